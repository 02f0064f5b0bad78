// Polls /status, and keeps the page in step with it and with the chosen model.

import { Activity } from "./activity.js";
import { forgetKey, hasKey, reasonOf, rememberKey, request } from "./api.js";
import { Chat } from "./chat.js";
import { byId, element, show } from "./dom.js";
import { showProblems } from "./problems.js";
import { RawRequest } from "./raw.js";
import { showModels, showSettings } from "./tables.js";

const POLL_INTERVAL_MS = 1000;
const POLL_TIMEOUT_MS = 10_000;

const main = document.querySelector("main");
const tabs = [byId("chat-tab"), byId("raw-tab")];
const [activity, chat, raw] = [new Activity(), new Chat(), new RawRequest()];
let status = null;
let selection = null;

async function poll() {
  try {
    const response = await request("/status", { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
    if (response.status === 401) return askForKey().then(poll);
    if (response.ok) update(await response.json());
    else showConnection(await reasonOf(response), "bad");
  } catch (error) {
    showConnection(`Cannot reach the server (${error.message})`, "bad");
  }
  setTimeout(poll, POLL_INTERVAL_MS);
}

/** Resolves once a key has been entered. */
async function askForKey() {
  const form = byId("unlock");
  byId("key-problem").textContent = hasKey() ? "The server refused that key." : "";
  forgetKey();
  showConnection("Locked", "");
  main.hidden = byId("picker").hidden = byId("problems").hidden = true;
  form.hidden = false;
  byId("key").focus();
  await new Promise((resolve) => form.addEventListener("submit", resolve, { once: true }));
  rememberKey(byId("key").value.trim());
  form.reset();
}

function update(latest) {
  status = latest;
  activity.record(status.models);
  if (status.draining) showConnection("Draining", "wait");
  else showConnection("Connected", "good");
  showProblems(status);
  byId("version").textContent = status.version;
  byId("unlock").hidden = true;
  byId("picker").hidden = !status.models.length;
  main.hidden = false;

  const picker = byId("model");
  const chosen = picker.value;
  show(picker, status.models.map(({ label }) => element("option", { value: label }, label)));
  if (status.models.some(({ label }) => label === chosen)) picker.value = chosen;
  draw();
}

function draw() {
  const model = status.models.find(({ label }) => label === byId("model").value);
  const wantsChat = Boolean(model?.generates || model?.status === "PENDING"); // Its task is unknown until it loads.
  if (selection?.label !== model?.label || selection?.wantsChat !== wantsChat) {
    selection = { label: model?.label, wantsChat };
    raw.select(model);
    openTab(byId(wantsChat ? "chat-tab" : "raw-tab"));
  }
  raw.offerExample(model);
  chat.select(model);
  activity.draw(model);
  showModels(status);
  showSettings(status, model, byId("show-defaults").checked);
}

function openTab(opened) {
  for (const tab of tabs) {
    tab.setAttribute("aria-selected", tab === opened);
    byId(tab.getAttribute("aria-controls")).hidden = tab !== opened;
  }
}

function showConnection(text, tone) {
  const connection = byId("connection");
  if (connection.textContent !== text) connection.textContent = text; // A screen reader repeats every write.
  connection.className = `state ${tone}`;
  main.classList.toggle("stale", tone === "bad");
}

for (const tab of tabs) tab.addEventListener("click", () => openTab(tab));
for (const id of ["model", "show-defaults"]) byId(id).addEventListener("change", draw);
byId("unlock").addEventListener("submit", (event) => event.preventDefault());
poll();
