// Every call to the server. Paths are relative, so the pages also work under a proxy's prefix.
import { byId } from "./dom.js";

const UNREACHABLE = "The server cannot be reached.";
const STREAM_PATH = "generate/stream";

// The key lasts as long as the tab, and is never written to a URL or to the clipboard.
const keyField = byId("key");
keyField.value = sessionStorage.getItem("key") ?? "";
keyField.addEventListener("input", () => sessionStorage.setItem("key", keyField.value));

function authorization() {
  const key = keyField.value.trim();
  return key ? { Authorization: `Bearer ${key}` } : {};
}

function refusal(status, text) {
  const hint = status === 401 ? " Enter the key at the top of the page." : "";
  try {
    return new Error(JSON.parse(text).error.message + hint);
  } catch {
    return new Error(`The server answered with status ${status}.${hint}`);
  }
}

/** The response, whatever its status. `body` is JSON text or a FormData. */
export function send(method, path, body, signal) {
  const type = typeof body === "string" ? { "Content-Type": "application/json" } : {};
  const request = new Request(path, { method, body, signal, headers: { ...type, ...authorization() } });
  return fetch(request).catch((error) => Promise.reject(signal?.aborted ? error : new Error(UNREACHABLE)));
}

export async function call(method, path, body, signal) {
  const response = await send(method, path, body && JSON.stringify(body), signal);
  if (!response.ok) throw refusal(response.status, await response.text());
  return response;
}

export const get = async (path) => (await call("GET", path)).json();

export async function* chunks(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let read; reader && !(read = await reader.read()).done; ) yield read.value;
}

export async function* generate(request, signal) {
  let unfinished = "";
  for await (const chunk of chunks(await call("POST", STREAM_PATH, request, signal))) {
    const lines = (unfinished + chunk).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const event = JSON.parse(line.slice("data:".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
      if (event.finish_reason) return;
    }
  }
  throw new Error("The connection closed before the text was complete.");
}

export function asCurl(request) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl -N ${quote(new URL(STREAM_PATH, location).href)}`,
    "-H 'Content-Type: application/json'",
    ...(authorization().Authorization ? ['-H "Authorization: Bearer $LORAKEET_API_KEY"'] : []),
    `-d ${quote(JSON.stringify(request))}`,
  ].join(" \\\n  ");
}

/** Uses XMLHttpRequest, since fetch does not tell an upload's progress. */
export function upload(name, form, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", `adapters/${name}`);
    for (const header of Object.entries(authorization())) request.setRequestHeader(...header);
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onerror = () => reject(new Error(UNREACHABLE));
    request.onabort = () => reject(signal.reason);
    request.onload = () =>
      request.status === 201 ? resolve(JSON.parse(request.response)) : reject(refusal(request.status, request.response));
    signal.onabort = () => request.abort();
    request.send(form);
  });
}
