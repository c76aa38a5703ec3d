// Corrects widget values when a workflow is loaded or queued.
import { app } from "../../scripts/app.js";
import { chainCallback, findWidget, iterateNodes } from "./graph.js";

// Older frontends saved a node's last message after its widget values, at the index of an input added since 0.2.0.
const ADDED_INPUTS = ["without_loader", "references", "lifter_steps", "guidance"];
const SAVED_MESSAGE = /^(Saved, with a blind test|Warming up |Picture \d+ of \d+: |Scoring )/;

function dropSavedMessages(node) {
  const defaults = node.widgets.filter(({ name }) => ADDED_INPUTS.includes(name)).map((widget) => [widget, widget.value]);
  chainCallback(node, "onConfigure", () => {
    for (const [widget, defaultValue] of defaults) {
      const { name, value: savedValue, options } = widget;
      const isInvalid = name === "without_loader" ? !options.values.includes(savedValue) : typeof savedValue !== typeof defaultValue;
      if (isInvalid || (name === "references" && SAVED_MESSAGE.test(savedValue))) widget.value = defaultValue;
    }
  });
}

// The server cannot distinguish a bypassed loader from a missing one, so a bypass is sent as "stock".
function overrideValueOnBypass(widget) {
  const isBypassedLoader = ({ node, inactiveMode }) => node.comfyClass === "DDiTLoader" && inactiveMode === "Bypassed";
  widget.serializeValue = () => ([...iterateNodes()].some(isBypassedLoader) ? "stock" : widget.value);
}

app.registerExtension({
  name: "ddit.inputs",
  nodeCreated(node) {
    if (["DDiTSampler", "DDiTSamplerAdvanced"].includes(node.comfyClass)) overrideValueOnBypass(findWidget(node, "without_loader"));
    if (["DDiTSampler", "DDiTSamplerAdvanced", "DDiTCompare", "DDiTTrainer"].includes(node.comfyClass)) dropSavedMessages(node);
  },
});
