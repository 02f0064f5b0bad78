// Models, workers and settings, as /status gives them.

import { byId, element, show } from "./dom.js";

const TONES = { Healthy: "good", READY: "good", FAILED: "bad" }; // Other states mean waiting.

export function showModels(models) {
  const none = element("p", { class: "muted" }, "No model is loaded.");
  show(byId("models"), models.length ? models.map(modelSection) : [none]);
}

export function showSettings(status, model, withDefaults) {
  const section = (title, settings) => {
    const items = settings.filter(({ source }) => withDefaults || source !== "default").map(settingItem);
    const body = items.length ? element("ul", {}, ...items) : element("p", { class: "muted" }, "All defaults.");
    return element("section", {}, element("h3", {}, title), body);
  };
  show(byId("settings"), [...(model ? [section(model.label, model.settings)] : []), section("Server", status.settings)]);
}

function settingItem({ key, value, source }) {
  const setting = element("code", {}, `${key}=`, element("span", { class: "value" }, value));
  return element("li", {}, setting, element("span", { class: "muted" }, source));
}

function modelSection(model) {
  const workers = model.workers.flatMap((worker) => workerRows(worker, model));
  return element(
    "section",
    { "aria-label": model.label },
    element("div", { class: "heading" }, element("h3", {}, model.label), state(model.status)),
    element("p", { class: "muted" }, model.task ?? ""),
    model.reason ? element("p", { class: model.status === "PENDING" ? "muted" : "error" }, model.reason) : "",
    table(["Worker", "State", "Process", "Requests"], workers),
  );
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
