// Synchronizes each node's panel with the last run of the open workflow.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { getRootGraph, iterateNodes } from "./graph.js";
import { Panel } from "./panel.js";

const SAMPLING_NODES = ["DDiTLoader", "DDiTSampler", "DDiTSamplerAdvanced"];
const JOB_NODES = ["DDiTCompare", "DDiTTuner", "DDiTTrainer"];
const PLACEHOLDERS = {
  none: "The result shows here after a run.",
  running: "Waiting for its turn.",
  stopped: "The last run stopped before it was used.",
  finished: "Not used in the last run.",
};
const THROTTLE_MS = 100, MAX_STORED_JOBS = 50, STORAGE_KEY = "ddit.jobs";
const panels = new WeakMap();
let lastStatus = { state: "none", cards: [] }, isFetching = false, isStale = false;

// Stores `card` under `key` if it has buttons, whose files survive a server restart.
// Returns the stored card in an array if there is no `card`, and otherwise an empty array.
function syncStoredJob(key, card) {
  const jobs = new Map(JSON.parse(localStorage.getItem(STORAGE_KEY)));
  const hasButtons = card?.state === "finished" && (card.pages.length || card.schedule.mode);
  if (hasButtons && JSON.stringify(card) !== JSON.stringify(jobs.get(key))) {
    jobs.delete(key);
    try {
      localStorage.setItem(STORAGE_KEY, JSON.stringify([...jobs.set(key, card)].slice(-MAX_STORED_JOBS)));
    } catch (error) {
      console.warn("DDiT cannot save this result in localStorage.", error);  // the storage is full
    }
  }
  return !card && jobs.has(key) ? [{ ...jobs.get(key), title: "An earlier result:" }] : [];
}

function drawPanels() {
  const workflow = getRootGraph().id;
  const { state, cards, kinds } = lastStatus.workflow === workflow ? lastStatus : { state: "none", cards: [] };
  const entries = [...iterateNodes()], titles = new Map(entries.map(({ node, id }) => [id, `${node.title} #${id}`]));
  // The instances of a subgraph share their node objects.
  for (const [node, instances] of Map.groupBy(entries.filter(({ node }) => panels.has(node)), ({ node }) => node)) {
    const ids = instances.filter(({ inactiveMode }) => !inactiveMode).map(({ id }) => id);
    const isJob = JOB_NODES.includes(node.comfyClass);
    let nodeCards = cards.filter((card) => (ids.includes(card.node) || ids.includes(card.loader)) && card.is_job === isJob);
    if (nodeCards.length > 1) nodeCards = nodeCards.map((card) => ({ ...card, title: titles.get(card.node) }));
    const storedCards = isJob && ids.length ? syncStoredJob(`${workflow} ${ids[0]}`, nodeCards.at(-1)) : [];
    const placeholder = nodeCards.length || (storedCards.length && state === "none") ? "" : PLACEHOLDERS[state];
    const note = ids.length ? placeholder : `${instances[0].inactiveMode}: this node does nothing.`;
    panels.get(node).drawContent(note, [...nodeCards, ...storedCards], kinds);
  }
}

async function refreshPanels() {
  isStale = true;
  if (isFetching) return;
  isFetching = true;
  try {
    while (isStale) {
      await new Promise((resolve) => setTimeout(resolve, THROTTLE_MS));
      isStale = false;
      if (![...iterateNodes()].some(({ node }) => panels.has(node))) continue;
      const workflow = getRootGraph().id;
      lastStatus = { workflow, ...await (await api.fetchApi(`/ddit/cards?${new URLSearchParams({ workflow })}`)).json() };
      drawPanels();
    }
  } finally {
    isFetching = false;
  }
}

app.registerExtension({
  name: "ddit.results",
  nodeCreated(node) {
    if (![...SAMPLING_NODES, ...JOB_NODES].includes(node.comfyClass)) return;
    panels.set(node, new Panel(node));
    refreshPanels();
  },
  afterConfigureGraph() {
    refreshPanels();
  },
  setup() {
    for (const event of ["ddit.changed", "status", "graphChanged"]) api.addEventListener(event, refreshPanels);
    app.canvas.canvas.addEventListener("litegraph:set-graph", refreshPanels);
  },
});
