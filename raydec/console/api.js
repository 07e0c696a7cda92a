// Calls the server that served this page. Paths are relative, so that it works behind a prefix too.

const KEY = "raydec-api-key";

// Fires "locked" when the server wants a key.
export const access = new EventTarget();

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

export const setKey = (key) => sessionStorage.setItem(KEY, key);

// A header holds bytes, and the server reads them as UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

export async function call(path, options = {}) {
  const headers = hasKey() ? { Authorization: `Bearer ${asBytes(sessionStorage.getItem(KEY))}` } : {};
  const response = await fetch(path, { ...options, headers: { ...headers, ...options.headers } });
  if (response.ok) return response;
  if (response.status === 401) access.dispatchEvent(new Event("locked"));
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `the server answered ${response.status}`);
}

// Yields each chunk of a streamed answer.
export async function* stream(path, body, signal) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body), signal };
  const reader = (await call(path, request)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unread + piece.value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the connection closed before the answer ended");
}
