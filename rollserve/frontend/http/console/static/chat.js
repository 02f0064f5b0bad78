// A conversation with the chosen model, over /v1/chat/completions.

import { events, reasonOf, request } from "./api.js";
import { byId, element, onSend, show } from "./dom.js";

export class Chat {
  #form = byId("chat");
  #transcript = byId("transcript");
  #messages = [];
  #model = null;

  constructor() {
    const { message, clear } = this.#form.elements;
    onSend(this.#form, (signal) => this.#send(signal));
    clear.addEventListener("click", () => this.#clear());
    message.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#form.requestSubmit();
    });
  }

  select(model) {
    const { adapter } = this.#form.elements;
    const [names, chosen] = [model?.adapters ?? [], adapter.value];
    this.#model = model;
    byId("adapter-choice").hidden = !names.length;
    show(adapter, ["", ...names].map((name) => element("option", { value: name }, name || "None")));
    if (names.includes(chosen)) adapter.value = chosen;
  }

  #clear() {
    this.#form.elements.stop.click();
    this.#messages = []; // a new array, so that the reply being stopped is added to the old one
    this.#transcript.replaceChildren();
  }

  async #send(signal) {
    const { message, image } = this.#form.elements;
    const [history, typed, [file]] = [this.#messages, message.value, image.files];
    const question = { role: "user", content: typed };
    const reasoning = element("details", { hidden: "", open: "" }, element("summary", {}, "Reasoning"));
    const text = element("p", { class: "text" });
    const footer = element("p", { class: "muted" }, "Waiting for the first token");
    this.#transcript.append(
      element("div", { class: "turn user" }, element("p", { class: "text" }, file ? `[${file.name}] ${typed}` : typed)),
      element("div", { class: "turn assistant" }, reasoning, text, footer),
    );
    footer.scrollIntoView({ block: "nearest" });
    message.value = image.value = "";

    let ending;
    try {
      if (file) question.content = [await imagePart(file), { type: "text", text: typed }];
      ending = await this.#stream([...history, question], signal, (delta) => {
        if (delta.content) text.append(delta.content);
        if (delta.reasoning_content) reasoning.append(delta.reasoning_content);
        reasoning.hidden &&= !delta.reasoning_content;
        footer.textContent = "";
      });
    } catch (error) {
      ending = signal.aborted ? "Stopped" : error.message;
      if (!signal.aborted) footer.className = "error";
    }
    footer.textContent = ending;
    // Chat templates want the roles to alternate, so a question that got no answer is left out.
    if (text.textContent) history.push(question, { role: "assistant", content: text.textContent });
    else if (footer.className === "error") message.value ||= typed;
  }

  /** Returns a line about how the reply went. */
  async #stream(messages, signal, onDelta) {
    const { temperature, max_tokens, adapter } = this.#form.elements;
    const body = JSON.stringify({
      model: this.#model?.label,
      adapters: adapter.value || undefined,
      messages,
      temperature: temperature.valueAsNumber,
      max_tokens: max_tokens.valueAsNumber,
      stream: true,
      stream_options: { include_usage: true },
    });
    const sentAt = performance.now();
    const headers = { "Content-Type": "application/json" };
    const response = await request("/v1/chat/completions", { method: "POST", headers, body, signal });
    if (!response.ok) throw new Error(await reasonOf(response));

    let firstAt, numTokens, finish;
    for await (const { choices: [choice], usage } of events(response)) {
      firstAt ??= performance.now();
      if (choice?.delta.content || choice?.delta.reasoning_content) onDelta(choice.delta);
      finish = choice?.finish_reason ?? finish;
      numTokens = usage?.completion_tokens ?? numTokens;
    }
    const rate = (numTokens - 1) / ((performance.now() - firstAt) / 1000);
    const facts = [
      `${numTokens} ${numTokens === 1 ? "token" : "tokens"}`,
      `first after ${Math.round(firstAt - sentAt)} ms`,
      rate > 0 && Number.isFinite(rate) && `${rate.toFixed(1)} tokens/s`,
      finish === "length" && "cut off at the token limit",
    ];
    return facts.filter(Boolean).join(" · ");
  }
}

async function imagePart(file) {
  const reader = new FileReader();
  await new Promise((resolve, reject) => {
    reader.onload = resolve;
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
  return { type: "image_url", image_url: { url: reader.result } };
}
