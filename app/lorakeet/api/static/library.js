// The list of adapters: which ones are compared, their versions, roll-back and deletion.
import { byId, count, element, setNote, size, toast } from "./dom.js";
import { call, get } from "./server.js";

const BASE = "";
// A browser opens six connections to a host. A seventh stream would wait, and its timings would mislead.
const MOST_COMPARED = 6;
const MOST_LISTED = 50;
const FILTER_FROM = 8;

export class Library {
  #adapters;
  #chosen = new Set([BASE]);
  #expanded = new Set();
  #onChange;

  /** `onChange` gets what is to be compared: "" for the base, "name" or "name@version". */
  constructor(onChange) {
    this.#onChange = onChange;
    byId("filter").oninput = () => this.#render();
    this.#render();
  }

  async refresh(toCompare) {
    try {
      const { adapters } = await get("adapters");
      // On the first visit there is something to compare at once.
      toCompare ??= this.#adapters ? undefined : adapters[0]?.name;
      this.#adapters = adapters;
    } catch (error) {
      return setNote(byId("library-note"), error.message, true);
    }
    const known = this.#adapters.flatMap(({ name, versions }) => [name, ...versions.map((id) => `${name}@${id}`)]);
    this.#chosen = new Set([...this.#chosen].filter((choice) => choice === BASE || known.includes(choice)));
    if (toCompare && this.#chosen.size < MOST_COMPARED) this.#chosen.add(toCompare);
    this.#render();
  }

  #render() {
    const all = this.#adapters ?? [];
    const wanted = byId("filter").value.toLowerCase();
    const found = all.filter(({ name }) => name.toLowerCase().includes(wanted));
    const focused = document.activeElement.id;
    byId("filter").hidden = all.length < FILTER_FROM && !wanted;
    byId("library").replaceChildren(
      element("li", {}, this.#checkbox(BASE, "Base model")),
      ...found.slice(0, MOST_LISTED).map((adapter) => this.#row(adapter)),
    );
    if (focused) byId(focused)?.focus({ preventScroll: true });
    const unlisted = found.length - MOST_LISTED;
    setNote(byId("library-note"), unlisted > 0 ? `${unlisted} more: filter to find them.` : "");
    this.#onChange([...this.#chosen]);
  }

  #row({ name, version, versions, rank, size_bytes, preloaded, error }) {
    const details = element(
      "details",
      { open: this.#expanded.has(name), ontoggle: () => this.#expanded[details.open ? "add" : "delete"](name) },
      element(
        "summary.quiet",
        { id: `versions:${name}` },
        `rank ${rank} · ${size(size_bytes)} · ${count(versions.length, "version")}`,
      ),
      element("ul", {}, ...versions.toReversed().map((id) => this.#versionRow(name, id, id === version))),
      preloaded
        ? element("p.quiet", {}, "Preloaded, and so read-only.")
        : element("button", { ariaLabel: `Delete ${name}`, onclick: () => this.#delete(name) }, "Delete"),
    );
    return element("li", {}, this.#checkbox(name, name), error && element("p.quiet.failed", {}, error), details);
  }

  #versionRow(name, version, current) {
    const activate = () => {
      // The button is about to go, and the keyboard should stay near.
      byId(`versions:${name}`).focus();
      this.#change(`${name} now serves ${version}.`, "POST", `adapters/${name}/activate`, { version });
    };
    return element(
      "li",
      {},
      this.#checkbox(`${name}@${version}`, element("code", {}, version)),
      current ? element("span.quiet", {}, "current") : element("button", { onclick: activate }, "Make current"),
    );
  }

  #checkbox(choice, label) {
    const box = element("input", { type: "checkbox", id: `compare:${choice}`, checked: this.#chosen.has(choice) });
    box.onchange = () => {
      if (box.checked && this.#chosen.size >= MOST_COMPARED) {
        box.checked = false;
        return toast(`A browser can stream ${MOST_COMPARED} at once. Untick one first.`);
      }
      this.#chosen[box.checked ? "add" : "delete"](choice);
      this.#onChange([...this.#chosen]);
    };
    return element("label", {}, box, label);
  }

  #delete(name) {
    if (confirm(`Delete ${name} and all its versions?`)) this.#change(`Deleted ${name}.`, "DELETE", `adapters/${name}`);
  }

  async #change(done, ...request) {
    try {
      await call(...request);
      await this.refresh();
      toast(done);
    } catch (error) {
      setNote(byId("library-note"), error.message, true);
    }
  }
}
