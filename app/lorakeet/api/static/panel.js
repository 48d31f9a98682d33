// One model's column: its streamed text, its speed and its tokens' probabilities.
import { element, setNote, toast } from "./dom.js";
import { asCurl, generate } from "./server.js";

const ALTERNATIVES = 5;
const ECHOED_CHARACTERS = 240;
const DARKEST_LOGPROB = Math.log(0.001);
const FIGURES = { speed: "tokens/s", wait: "to first token", tokens: "tokens", seed: "seed" };

export class Panel {
  #adapter;
  #request;
  #running;
  #tokens = [];
  #inspected = -1;
  #version = element("code");
  #text = element("div.text", { tabIndex: 0, onkeydown: (event) => this.#step(event) });
  #alternatives = element("p.alternatives", { ariaLive: "polite" });
  #note = element("p.quiet", { role: "status" });
  #figures = Object.fromEntries(Object.keys(FIGURES).map((name) => [name, element("dd", {}, "–")]));

  /** `adapter` is "name", "name@version", or "" for the base. `readForm` gives the request now on the page. */
  constructor(adapter, readForm) {
    this.#adapter = adapter;
    const [name, version = ""] = (adapter || "Base model").split("@");
    this.#version.textContent = version;
    const copy = element("button", { onclick: () => this.#copy(readForm()) }, "Copy as curl");
    const figures = Object.entries(FIGURES).map(([figure, label]) =>
      element("div", {}, element("dt", {}, label), this.#figures[figure]),
    );
    this.node = element(
      "section.card.panel",
      { ariaLabel: adapter || name },
      element("header", {}, element("h2", {}, name, " ", this.#version), copy),
      this.#text,
      this.#note,
      this.#alternatives,
      element("dl", {}, ...figures),
    );
  }

  async run(request) {
    this.#reset(request);
    const start = performance.now();
    let first;
    let received = 0;
    try {
      const scored = { ...this.#addressed(request), logprobs: ALTERNATIVES };
      for await (const event of generate(scored, this.#running.signal)) {
        received += event.token_ids.length;
        first ??= { time: performance.now(), received };
        this.#show(event);
        this.#figures.wait.textContent = `${Math.round(first.time - start)} ms`;
        this.#figures.tokens.textContent = received;
        const speed = (1000 * (received - first.received)) / (performance.now() - first.time);
        if (speed > 0 && speed < Infinity) this.#figures.speed.textContent = speed.toFixed(1);
      }
    } catch (error) {
      const stopped = this.#running.signal.aborted;
      setNote(this.#note, stopped ? "Stopped." : error.message, !stopped);
    }
    this.node.ariaBusy = "false";
  }

  stop() {
    this.#running?.abort();
  }

  #addressed(request) {
    return this.#adapter ? { adapter: this.#adapter, ...request } : request;
  }

  #reset(request) {
    this.#request = request;
    this.#running = new AbortController();
    this.#tokens = [];
    this.#inspected = -1;
    this.node.ariaBusy = "true";
    const tail = [...request.prompt].slice(-ECHOED_CHARACTERS).join("");
    this.#text.replaceChildren(element("span.echo", {}, tail === request.prompt ? tail : `…${tail}`));
    this.#alternatives.replaceChildren();
    setNote(this.#note, "");
    for (const figure of Object.values(this.#figures)) figure.textContent = "–";
    this.#figures.seed.textContent = request.seed;
  }

  #show(event) {
    event.token_ids.forEach((id, at) => {
      const index = this.#tokens.length;
      const node = element("span.token", { onpointerenter: () => this.#inspect(index) });
      const logprob = event.logprobs[at];
      node.style.setProperty("--surprise", `${Math.round(100 * Math.min(1, logprob / DARKEST_LOGPROB))}%`);
      this.#tokens.push({ id, logprob, node, text: event.tokens[at], top: event.top_logprobs[at] });
      this.#text.append(node);
    });
    this.#fill(event.text);
    if (event.adapter) this.#version.textContent = event.adapter.split("@")[1];
  }

  /** Deals new text out to the tokens that it came from. It can lag behind them, while a stop string may be forming. */
  #fill(text) {
    const lastFilled = Math.max(0, this.#tokens.findLastIndex(({ node }) => node.textContent));
    for (const token of this.#tokens.slice(lastFilled)) {
      const room = token === this.#tokens.at(-1) ? text.length : token.text.length - token.node.textContent.length;
      token.node.textContent += text.slice(0, Math.max(0, room));
      text = text.slice(Math.max(0, room));
    }
  }

  #step(event) {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move && this.#tokens[this.#inspected + move]) this.#inspect(this.#inspected + move);
  }

  #inspect(index) {
    this.#tokens[this.#inspected]?.node.classList.remove("inspected");
    this.#inspected = index;
    const chosen = this.#tokens[index];
    chosen.node.classList.add("inspected");
    const listed = chosen.top.some(({ id }) => id === chosen.id) ? chosen.top : [...chosen.top, chosen];
    const chips = listed.map(({ id, text, logprob }) => {
      const share = `${Number((100 * Math.exp(logprob)).toPrecision(2))}%`;
      return element(id === chosen.id ? "span.chosen" : "span", {}, element("code", {}, JSON.stringify(text)), share);
    });
    this.#alternatives.replaceChildren(...chips);
  }

  /** Copies the form's request, with the seed of the text on show, so that the command repeats that text. */
  async #copy(request) {
    const command = asCurl(this.#addressed({ ...request, seed: request.seed ?? this.#request?.seed }));
    try {
      await navigator.clipboard.writeText(command);
      toast("Copied the curl command.");
    } catch {
      // A page on plain HTTP has no clipboard, unless it is on localhost.
      this.#note.replaceChildren(element("textarea", { value: command, rows: 6, readOnly: true, ariaLabel: "curl" }));
      this.#note.firstChild.select();
      toast("The command is selected and ready to copy.");
    }
  }
}
