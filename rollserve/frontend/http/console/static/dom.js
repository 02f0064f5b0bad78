// Building the page. Strings become text nodes and never markup, whoever wrote them.

export const byId = (id) => document.getElementById(id);

export const timeOfDay = (seconds) => new Date(1000 * seconds).toLocaleTimeString();

export function element(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svgElement(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Leaves unchanged children in place, so that a poll does not clear the user's text selection. */
export function show(parent, children) {
  const current = [...parent.children];
  if (current.length !== children.length || children.some((child, index) => !child.isEqualNode(current[index]))) {
    parent.replaceChildren(...children);
  }
}

/** Runs `work(signal)` when the form is submitted, one at a time. The form's Stop button aborts the signal. */
export function onSend(form, work) {
  const { send, stop } = form.elements;
  let running = null;
  const setRunning = (controller) => {
    running = controller;
    send.disabled = Boolean(running);
    stop.disabled = !running;
  };
  stop.addEventListener("click", () => running.abort());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running) return;
    setRunning(new AbortController());
    try {
      await work(running.signal);
    } finally {
      setRunning(null);
    }
  });
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
