// The console's entry point: asks for the API key, switches between the views, and refreshes the live statistics.

import { authEvents, fetchApi, hasKey, setKey } from "./api.js";
import { byId, element } from "./dom.js";
import { refreshLive } from "./live.js";
import { setUpPlayground } from "./playground.js";
import { showRoofline } from "./roofline-view.js";

const REFRESH_MS = 1500;
const rooflineSection = document.querySelector("[data-view=roofline]");
let rooflineRequested = false;

async function loadRoofline() {
  rooflineRequested = true;
  rooflineSection.replaceChildren(element("p", { class: "muted" }, "Estimating memory and speed…"));
  try {
    showRoofline(rooflineSection, await (await fetchApi("console/roofline.json")).json());
  } catch (error) {
    rooflineRequested = false;
    rooflineSection.replaceChildren(element("p", { class: "problem" }, `The roofline could not be loaded: ${error.message}`));
  }
}

function showView() {
  const name = location.hash === "#roofline" ? "roofline" : "playground";
  for (const view of document.querySelectorAll("[data-view]")) view.hidden = view.dataset.view !== name;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  if (name === "roofline" && !rooflineRequested && !byId("views").hidden) loadRoofline();
}

// Updates the live statistics. The views appear after the first attempt that the server doesn't answer with 401.
async function refresh() {
  try {
    await refreshLive();
    byId("live-problem").textContent = "";
  } catch (error) {
    byId("live-problem").textContent = `${error.message} The figures above are out of date.`;
  }
  byId("live").classList.toggle("stale", byId("live-problem").textContent !== "");
  if (byId("unlock").hidden && byId("views").hidden) {
    byId("views").hidden = false;
    showView();
  }
}

async function keepRefreshing() {
  if (!document.hidden && byId("unlock").hidden) await refresh();
  setTimeout(keepRefreshing, REFRESH_MS);
}

authEvents.addEventListener("locked", () => {
  byId("views").hidden = true;
  byId("unlock").hidden = false;
  byId("key-problem").textContent = hasKey() ? "That key was refused." : "";
  byId("key").focus();
});

byId("unlock").addEventListener("submit", async (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  byId("unlock").hidden = true;
  await refresh();
  byId("prompt").focus();
});

addEventListener("hashchange", showView);
setUpPlayground();
showView();
keepRefreshing();
