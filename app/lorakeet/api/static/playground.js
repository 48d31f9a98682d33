// Wires the playground together: the form, the panels and the adapters.
import { byId, setNote, toast } from "./dom.js";
import { Library } from "./library.js";
import { Panel } from "./panel.js";
import { get } from "./server.js";
import { enableUploads } from "./upload.js";

const form = byId("request");
let panels = new Map();
let running = false;

function readForm() {
  const numbers = [...new FormData(form)].filter(([, value]) => value !== "");
  const stop = byId("stop").value.replaceAll("\\n", "\n");
  return {
    prompt: byId("prompt").value,
    ...Object.fromEntries(numbers.map(([name, value]) => [name, Number(value)])),
    ...(stop && { stop }),
  };
}

function showPanels(choices) {
  for (const [choice, panel] of panels) {
    if (choices.includes(choice)) continue;
    panel.stop();
    panel.node.remove();
  }
  panels = new Map(choices.map((choice) => [choice, panels.get(choice) ?? new Panel(choice, readForm)]));
  byId("panels").append(...[...panels.values()].map(({ node }) => node).filter((node) => !node.isConnected));
}

function stopAll() {
  for (const panel of panels.values()) panel.stop();
}

async function runAll() {
  if (!panels.size) return toast("Tick the base model or an adapter first.");
  // With one seed for all, the panels differ only by their adapters.
  const request = readForm();
  request.seed ??= Math.floor(Math.random() * 1e5);
  running = true;
  byId("generate").textContent = "Stop";
  await Promise.all([...panels.values()].map((panel) => panel.run(request)));
  running = false;
  byId("generate").textContent = "Generate";
  showHealth();
}

async function showHealth() {
  try {
    const { model, device, dtype } = await get("health");
    setNote(byId("health"), `${model} · ${device} · ${dtype}`);
  } catch (error) {
    setNote(byId("health"), error.message, true);
  }
}

/** Calls `show` now, since a browser may restore a control's value on reload, and on every change. */
function follow(input, show) {
  input.addEventListener("input", show);
  show();
}

form.onsubmit = (event) => {
  event.preventDefault();
  running ? stopAll() : runAll();
};
document.onkeydown = (event) => {
  if (byId("upload").open) return;
  if (event.key === "Escape") stopAll();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    if (!running) form.requestSubmit();
  }
};
for (const slider of document.querySelectorAll(".slider input")) {
  follow(slider, () => (slider.previousElementSibling.value = Number(slider.value).toFixed(2)));
}
follow(byId("shade"), () => document.body.classList.toggle("shaded", byId("shade").checked));

const library = new Library(showPanels);
enableUploads((name) => library.refresh(name));
byId("key").onchange = () => library.refresh();
// Coming back from a terminal shows what was pushed there.
document.onvisibilitychange = window.onfocus = () => document.hidden || library.refresh();
library.refresh();
showHealth();
