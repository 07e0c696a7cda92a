// Sends requests to the server that served this page. Paths are relative, so that it also works under a URL prefix.

const STORAGE_KEY = "raydec-api-key";

// Fires a "locked" event whenever the server answers 401, so that the page can ask for the API key.
export const authEvents = new EventTarget();

export const hasKey = () => sessionStorage.getItem(STORAGE_KEY) !== null;

export const setKey = (key) => sessionStorage.setItem(STORAGE_KEY, key);

// fetch() takes one byte per character in a header, and the server decodes those bytes as UTF-8.
const asUtf8Bytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

// Like fetch(), but sends the API key, and throws the server's error message if the request fails.
export async function fetchApi(path, options = {}) {
  const headers = hasKey() ? { Authorization: `Bearer ${asUtf8Bytes(sessionStorage.getItem(STORAGE_KEY))}` } : {};
  const response = await fetch(path, { ...options, headers: { ...headers, ...options.headers } });
  if (response.ok) return response;
  if (response.status === 401) authEvents.dispatchEvent(new Event("locked"));
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `the server answered ${response.status}`);
}

// Posts a request, and yields the JSON chunk in each server-sent event of the response.
export async function* streamChunks(path, body, signal) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body), signal };
  const reader = (await fetchApi(path, request)).body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (partialLine + piece.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the connection closed before the response ended");
}
