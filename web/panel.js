// The status panel at the bottom of a node. A card is the JSON of a NodeStatus, in ddit_core/ui/node_status.py.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { chainCallback } from "./graph.js";
import { replaceTunerWithSchedule } from "./schedule.js";

const MIN_HEIGHT = 36, MARGIN = 10, LAYOUT_DELAY_MS = 500;
const PAGE_LABELS = { "report.html": "Open report", "blind-test.html": "Blind test" };
const ABORT_LABELS = { cancelled: "Cancelled", failed: "Stopped by an error" };

const appendElement = (parent, tag, properties) => parent.appendChild(Object.assign(document.createElement(tag), properties));

appendElement(document.head, "link", { rel: "stylesheet", href: new URL("panel.css", import.meta.url) });

function drawSteps(parent, { steps, total, legend }, kinds) {
  const strip = appendElement(parent, "div", { className: "ddit-strip" }), width = 100 / Math.max(total, steps.length);
  for (const [index, kind] of steps.entries()) {
    const { label, color, skipped } = kinds[kind];
    const bar = appendElement(strip, "div", { title: `Step ${index + 1}: ${label}` });
    bar.style.cssText = `left: ${index * width}%; width: ${width * (total > 100 ? 1 : 0.8)}%; height: ${skipped ? 30 : 100}%`;
    bar.style.background = color;
    bar.dataset.kind = kind;
  }
  const row = appendElement(parent, "div", { className: "ddit-legend" });
  for (const [kind, textContent] of Object.entries(legend)) {
    appendElement(row, "span", { textContent }).style.borderColor = kinds[kind].color;
  }
}

function drawButtons(parent, { pages, schedule }, node) {
  const row = appendElement(parent, "div", { className: "ddit-buttons" });
  for (const page of pages) {
    const href = api.apiURL(`/ddit/results/${page}`);
    appendElement(row, "a", { textContent: PAGE_LABELS[page.split("/").pop()], href, target: "_blank", rel: "noopener" });
  }
  const onclick = () => replaceTunerWithSchedule(node, schedule);
  if (schedule.mode) appendElement(row, "button", { textContent: "Keep as DDiT Schedule", onclick });
}

function drawCard(parent, card, kinds, node) {
  const element = appendElement(parent, "div", { className: "ddit-card" }), abortLabel = ABORT_LABELS[card.state];
  if (card.title) appendElement(element, "div", { className: "ddit-secondary", textContent: card.title });
  const abortText = card.steps.length ? `${abortLabel} after step ${card.steps.length} of ${card.total}` : abortLabel;
  appendElement(element, "div", { className: "ddit-headline", textContent: abortLabel ? abortText : card.headline });
  drawButtons(element, card, node);
  if (card.steps.length) drawSteps(element, card, kinds);
  for (const line of card.lines) appendElement(element, "div", { textContent: line });
}

export class Panel {
  constructor(node) {
    this.node = node;
    this.extraHeight = 0;  // the content's height beyond MIN_HEIGHT
    this.addedHeight = 0;  // the resulting increase of the node's height
    this.baseHeight = null;  // the node's height without that increase, while the frontend's layout is pending
    this.root = Object.assign(document.createElement("div"), { className: "ddit-panel" });
    this.root.style.minHeight = `${MIN_HEIGHT}px`;
    this.content = appendElement(this.root, "div");
    const getHeight = () => MIN_HEIGHT + this.extraHeight + 2 * MARGIN;
    const options = { serialize: false, hideOnZoom: false, hideInPanel: true, getMinHeight: getHeight, getMaxHeight: getHeight };
    node.addDOMWidget("result", "ddit-panel", this.root, options).serialize = false;
    // The added height is not serialized, or each result would create an undo step.
    chainCallback(node, "onSerialize", (saved) => { saved.size = [saved.size[0], this.getBaseHeight()]; });
    const observer = new ResizeObserver(() => this.resizeToContent());
    chainCallback(node, "onAdded", () => observer.observe(this.content));
    chainCallback(node, "onRemoved", () => observer.disconnect());
  }

  getBaseHeight() {
    return this.baseHeight ?? this.node.size[1] - this.addedHeight;
  }

  resizeToContent() {
    const { node, content } = this, extraHeight = Math.max(0, content.offsetHeight - MIN_HEIGHT);
    if (!content.offsetWidth || extraHeight === this.extraHeight) return;
    this.baseHeight = this.getBaseHeight();
    this.extraHeight = extraHeight;
    this.root.style.minHeight = `${MIN_HEIGHT + extraHeight}px`;
    node.setSize([node.size[0], this.baseHeight + extraHeight]);
    node.setDirtyCanvas(true, true);
    clearTimeout(this.layoutTimer);
    this.layoutTimer = setTimeout(() => {
      [this.addedHeight, this.baseHeight] = [node.size[1] - this.baseHeight, null];
    }, LAYOUT_DELAY_MS);
  }

  drawContent(note, cards = [], kinds = {}) {
    // After an undo, Nodes 2.0 keeps the element of the node that this one has replaced.
    const nodeElement = this.node.graph === app.canvas.graph && document.querySelector(`[data-node-id="${CSS.escape(this.node.id)}"]`);
    if (nodeElement && !nodeElement.contains(this.root)) nodeElement.querySelector(".ddit-panel")?.replaceWith(this.root);
    const serializedContent = JSON.stringify([note, cards]);
    if (serializedContent === this.serializedContent) return;
    this.serializedContent = serializedContent;
    this.content.replaceChildren();
    if (note) appendElement(this.content, "div", { className: "ddit-secondary", textContent: note });
    for (const card of cards) drawCard(this.content, card, kinds, this.node);
  }
}
