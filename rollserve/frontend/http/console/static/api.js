// Talking to the server that served this page, and to no other.

const KEY = "rollserve.apiKey";

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const rememberKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

/** Like fetch, for a path that starts with "/". */
export function request(path, { headers = {}, ...options } = {}) {
  // fetch sends each character of a header as one byte, and the server reads the key as UTF-8.
  const key = hasKey() && String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem(KEY)));
  const authorization = key ? { Authorization: `Bearer ${key}` } : {};
  return fetch(`.${path}`, { cache: "no-store", headers: { ...headers, ...authorization }, ...options });
}

/** The reason in an error reply, in any of the server's dialects. */
export async function reasonOf(response) {
  const body = await response.json().catch(() => null);
  return body?.error?.message ?? body?.error ?? body?.message ?? `HTTP ${response.status}`;
}

/** The reply's text as it arrives. */
export async function* texts(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let part = await reader.read(); !part.done; part = await reader.read()) yield part.value;
}

/** The objects of an OpenAI stream. Throws the error that ends it, and also if it is cut short. */
export async function* events(response) {
  let rest = "";
  for await (const text of texts(response)) {
    const lines = (rest + text).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection closed before the reply was complete.");
}
