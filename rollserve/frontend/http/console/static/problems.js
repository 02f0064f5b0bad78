// What is wrong, at the top of the page.

import { byId, element, show, timeOfDay } from "./dom.js";

const RECENT_S = 300;

export function showProblems(status) {
  const refused = status.failed_loads.filter(({ time }) => isRecent(time, status.time));
  const named = (model, text) => (status.models.length > 1 ? `${model.label}: ${text}` : text);
  const problems = [
    ...(status.draining ? [["error", `Draining: ${counted(status.in_flight, "request")} left to finish`]] : []),
    ...refused.map(({ label, reason }) => ["error", `${label} failed to load: ${reason}`]),
    ...status.models.flatMap((model) => faultsOf(model, status.time).map((text) => ["error", `${model.label}: ${text}`])),
    ...status.models.flatMap((model) => model.warnings.map((text) => ["warning", named(model, text)])),
    ...status.warnings.map((text) => ["warning", text]),
  ];
  byId("problems").hidden = !problems.length;
  show(byId("problems"), problems.map(([tone, text]) => element("p", { class: tone }, text)));
}

function faultsOf(model, now) {
  if (["FAILED", "Unhealthy"].includes(model.status)) return [model.reason];
  const faults = model.workers.flatMap(({ state, last_error, failed_at }) => {
    if (state === "FAILED") return [`${last_error}, and will not be restarted`];
    return isRecent(failed_at, now) ? [`${last_error} (at ${timeOfDay(failed_at)})`] : [];
  });
  // A status below 424 is the client's own mistake.
  const latest = model.recent_errors.findLast(({ status, time }) => status >= 424 && isRecent(time, now));
  const share = `${model.errors} of ${counted(model.requests, "request")} failed`;
  return latest ? [`${share}. The latest cause: ${latest.cause}`, ...faults] : faults;
}

const isRecent = (time, now) => time !== null && now - time < RECENT_S;
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
