// Any request to this server, and its reply as it arrives.

import { request, texts } from "./api.js";
import { byId, element, onSend } from "./dom.js";

const TEXT_TYPE = /^text\/|json|xml|^$/i;
const MAX_SHOWN_CHARACTERS = 1_000_000;
const TEXT_EXAMPLE = JSON.stringify({ inputs: "The capital of France is" });

export class RawRequest {
  #form = byId("raw");
  #status = byId("raw-status");
  #reply = byId("raw-reply");
  #download = null;
  #example = "";

  constructor() {
    const { file, unchoose } = this.#form.elements;
    onSend(this.#form, (signal) => this.#send(signal));
    file.addEventListener("change", () => this.#showChoice());
    unchoose.addEventListener("click", () => {
      file.value = "";
      this.#showChoice();
    });
  }

  /** A chosen file is what is sent, so the body cannot be typed in until the file is cleared. */
  #showChoice() {
    const { file, type, body, unchoose } = this.#form.elements;
    const [chosen] = file.files;
    type.value = chosen ? chosen.type || "application/octet-stream" : type.defaultValue;
    body.disabled = Boolean(chosen);
    unchoose.hidden = !chosen;
  }

  /** A model's example is known only once it has loaded. A body that was typed is kept. */
  offerExample(model) {
    const { body } = this.#form.elements;
    const example = model?.example ?? TEXT_EXAMPLE;
    if (example !== this.#example && body.value === this.#example) body.value = this.#example = example;
  }

  select(model) {
    const parts = model ? ["predictions", model.name, model.version] : ["invocations"];
    this.#form.elements.path.value = `/${parts.filter(Boolean).map(encodeURIComponent).join("/")}`;
  }

  async #send(signal) {
    const { verb, path, type, body, file } = this.#form.elements;
    const content = { headers: { "Content-Type": type.value }, body: file.files[0] ?? body.value };
    const sentAt = performance.now();
    this.#reply.replaceChildren();
    this.#report("Waiting");
    try {
      const response = await request(path.value, { method: verb.value, signal, ...(verb.value === "POST" && content) });
      const replyType = response.headers.get("Content-Type") ?? "";
      const summary = [`${response.status} ${response.statusText}`.trim(), replyType].filter(Boolean).join(" · ");
      this.#report(summary, !response.ok);
      if (response.body) await (TEXT_TYPE.test(replyType) ? this.#showText(response) : this.#offerFile(response));
      this.#report(`${summary} · ${Math.round(performance.now() - sentAt)} ms`, !response.ok);
    } catch (error) {
      this.#report(signal.aborted ? "Stopped" : `The request failed: ${error.message}`, !signal.aborted);
    }
  }

  #report(text, isError = false) {
    this.#status.textContent = text;
    this.#status.className = isError ? "error" : "muted";
  }

  async #showText(response) {
    let room = MAX_SHOWN_CHARACTERS;
    for await (const text of texts(response)) {
      if (room > 0) this.#reply.append(text.slice(0, room));
      room -= text.length;
    }
    if (room < 0) this.#reply.append(`\n… and ${-room} more characters`);
  }

  /** The file loses its type, since a browser would render some types as a page of this origin. */
  async #offerFile(response) {
    const file = new Blob([await response.blob()], { type: "application/octet-stream" });
    URL.revokeObjectURL(this.#download);
    this.#download = URL.createObjectURL(file);
    this.#reply.append(element("a", { href: this.#download, download: "reply" }, `Save the reply (${file.size} bytes)`));
  }
}
