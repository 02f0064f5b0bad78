// What is wrong, at the top of the page.

import { byId, element, show } from "./dom.js";

const RECENT_S = 300;

export function showProblems(status) {
  const problems = [
    ...(status.draining ? [["error", `Draining: ${counted(status.in_flight, "request")} left to finish`]] : []),
    ...status.failed_loads.map(({ label, reason }) => ["error", `${label} failed to load: ${reason}`]),
    ...status.models.flatMap((model) => problemsOf(model, status.time)),
    ...[status, ...status.models].flatMap(({ warnings }) => warnings.map((text) => ["warning", text])),
  ];
  byId("problems").hidden = !problems.length;
  show(byId("problems"), problems.map(([tone, text]) => element("p", { class: tone }, text)));
}

/** A status below 424 is the client's own mistake. */
function problemsOf(model, now) {
  if (["FAILED", "Unhealthy"].includes(model.status)) return [["error", `${model.label}: ${model.reason}`]];
  const fault = model.recent_errors.findLast((error) => error.status >= 424 && now - error.time < RECENT_S);
  if (!fault) return [];
  const share = `${model.errors} of ${counted(model.requests, "request")} failed`;
  return [["error", `${model.label}: ${share}. The latest cause: ${fault.cause}`]];
}

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
