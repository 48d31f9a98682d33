// Builds the page from nodes and never from markup, so that prompts, outputs and names stay text.

export const byId = (id) => document.getElementById(id);

/** `element("p.quiet", { title }, ...children)`. Children that are false or null are left out. */
export function element(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

export function setNote(node, text, failed = false) {
  node.textContent = text;
  node.classList.toggle("failed", failed);
}

let toastTimer;

export function toast(text) {
  setNote(byId("toast"), text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => setNote(byId("toast"), ""), 2500 + 40 * text.length);
}

export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

export const size = (bytes) => (bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`);
