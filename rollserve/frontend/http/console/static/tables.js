// Models, workers and settings, as /status gives them.

import { byId, element, show, timeOfDay } from "./dom.js";

const TONES = { Healthy: "good", READY: "good", FAILED: "bad" }; // Other states mean waiting.

/** Those in trouble come first. */
export function showModels({ models, failed_loads, draining }) {
  const refused = failed_loads.map((failure) => ({ ...failure, status: "FAILED", workers: [], recent_errors: [] }));
  const isHealthy = (model) => Number(model.status === "Healthy");
  const sections = [...refused, ...models]
    .sort((one, other) => isHealthy(one) - isHealthy(other) || other.recent_errors.length - one.recent_errors.length)
    .map((model) => modelSection(draining && isHealthy(model) ? { ...model, status: "Draining" } : model));
  show(byId("models"), sections.length ? sections : [element("p", { class: "muted" }, "No model is loaded.")]);
}

export function showSettings(status, model, withDefaults) {
  const section = (title, settings) => {
    const items = settings.filter(({ source }) => withDefaults || source !== "default").map(settingItem);
    const body = items.length ? element("ul", {}, ...items) : element("p", { class: "muted" }, "All defaults.");
    return element("section", {}, element("h3", {}, title), body);
  };
  show(byId("settings"), [...(model ? [section(model.label, model.settings)] : []), section("Server", status.settings)]);
}

function settingItem({ key, value, source, warning }) {
  const setting = element("code", {}, `${key}=`, element("span", { class: "value" }, value));
  const note = warning ? element("p", { class: "warning" }, warning) : "";
  return element("li", warning ? { class: "marked" } : {}, setting, element("span", { class: "muted" }, source), note);
}

function modelSection(model) {
  const workers = model.workers.flatMap((worker) => workerRows(worker, model));
  return element(
    "section",
    { "aria-label": model.label },
    element("div", { class: "heading" }, element("h3", {}, model.label), state(model.status)),
    element("p", { class: "muted" }, factsOf(model).join(" · ")),
    model.reason ? element("p", { class: model.status === "PENDING" ? "muted" : "error" }, model.reason) : "",
    model.recent_errors.length ? element("ul", { class: "latest", "aria-label": "Latest errors" }, ...errorItems(model)) : "",
    model.status === "FAILED" ? "" : table(["Worker", "State", "Process", "Requests"], workers),
  );
}

function factsOf(model) {
  const share = (part, whole, what) => whole && `${Math.round((100 * part) / whole)}% of ${what}`;
  return [
    model.task,
    share(model.errors, model.requests, "requests failed"),
    share(model.cached_tokens, model.prompt_tokens, "prompt tokens cached"),
    share(model.accepted_tokens, model.drafted_tokens, "draft tokens accepted"),
  ].filter(Boolean);
}

function errorItems(model) {
  return model.recent_errors.toReversed().map(({ time, request_id, status, cause }) => {
    const details = element("span", { class: "muted" }, `${timeOfDay(time)} · ${status} · ${request_id}`);
    return element("li", {}, element("span", { class: "error" }, cause), details);
  });
}

function workerRows(worker, model) {
  const note = (tone, text) => element("tr", {}, element("td", { colspan: 4, class: `note ${tone}` }, text));
  return [
    row(worker.name.replace(model.label, ""), state(worker.state), worker.pid ?? "–", worker.requests),
    ...(worker.progress ? [note("muted", worker.progress)] : []),
    ...(worker.last_error ? [note("error", `Last error: ${worker.last_error}`)] : []),
  ];
}

function state(word) {
  return element("span", { class: `state ${TONES[word] ?? ""}` }, word[0] + word.slice(1).toLowerCase());
}

function table(headings, rows) {
  const head = element("tr", {}, ...headings.map((heading) => element("th", { scope: "col" }, heading)));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, ...rows));
}

const row = (...cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
