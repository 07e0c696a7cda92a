// Sends requests to the server that served this page. Paths are relative, so that it also works under a URL prefix.

const STORAGE_KEY = "raydec-api-key";
const RECONNECT_MS = 500;
const MAX_OUTAGE_MS = 120_000;
const MAX_FRUITLESS_CONNECTIONS = 32; // in a row, that a server accepted and that broke before a new event

// Fires a "locked" event whenever the server answers 401, so that the page can ask for the API key.
export const authEvents = new EventTarget();

export const hasKey = () => sessionStorage.getItem(STORAGE_KEY) !== null;

export const setKey = (key) => sessionStorage.setItem(STORAGE_KEY, key);

// fetch() takes one byte per character in a header, and the server decodes those bytes as UTF-8.
const asUtf8Bytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

class ApiFailure extends Error {
  // `mayPass` says that the same request might succeed later.
  constructor(message, mayPass) {
    super(message);
    this.mayPass = mayPass;
  }
}

// Like fetch(), but sends the API key, and throws the server's error message if the request fails.
export async function fetchApi(path, options = {}) {
  const headers = hasKey() ? { Authorization: `Bearer ${asUtf8Bytes(sessionStorage.getItem(STORAGE_KEY))}` } : {};
  const response = await fetch(path, { ...options, headers: { ...headers, ...options.headers } }).catch((error) => {
    throw error.name === "AbortError" ? error : new ApiFailure("The server can't be reached.", true);
  });
  if (response.ok) return response;
  if (response.status === 401) authEvents.dispatchEvent(new Event("locked"));
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw new ApiFailure(message, response.status >= 500 || [404, 429].includes(response.status));
}

// Yields each whole server-sent event of a response, until its connection ends or breaks.
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch((error) => (error.name === "AbortError" ? Promise.reject(error) : { done: true }));
  let unfinished = "";
  for (let piece = await read(); !piece.done; piece = await read()) {
    const events = (unfinished + piece.value).split("\n\n");
    unfinished = events.pop();
    const field = (event, name) => event.split("\n").find((line) => line.startsWith(`${name}: `))?.slice(name.length + 2);
    for (const event of events) yield { id: field(event, "id"), data: field(event, "data") };
  }
}

// Posts a request, and yields the JSON chunk in each event of the response. A stream that breaks is resumed after its
// last event, as raydec/client.py does it.
export async function* streamChunks(path, body, signal) {
  const request = { method: "POST", body: JSON.stringify(body), signal };
  let lastId = null;
  let brokenAt = null;
  let fruitless = 0;
  for (;;) {
    const headers = { "Content-Type": "application/json", ...(lastId && { "Last-Event-ID": lastId }) };
    try {
      const response = await fetchApi(path, { ...request, headers });
      brokenAt = null;
      fruitless += 1;
      for await (const { id, data } of eventsOf(response)) {
        if (data === "[DONE]") return;
        const chunk = JSON.parse(data);
        if (chunk.error) throw new ApiFailure(chunk.error.message, id?.endsWith(".retry"));
        lastId = id;
        fruitless = 0;
        yield chunk;
      }
      throw new ApiFailure("The connection closed before the answer ended.", true);
    } catch (error) {
      brokenAt ??= performance.now();
      const isHopeless = performance.now() - brokenAt > MAX_OUTAGE_MS || fruitless >= MAX_FRUITLESS_CONNECTIONS;
      if (!error.mayPass || !lastId || isHopeless) throw error;
    }
    await new Promise((resolve) => setTimeout(resolve, RECONNECT_MS));
  }
}
