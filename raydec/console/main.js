// Unlocks the page, and switches between its views.

import { access, call, hasKey, setKey } from "./api.js";
import { byId, element } from "./dom.js";
import { refreshLive } from "./live.js";
import { setUpPlayground } from "./playground.js";
import { showRoofline } from "./roofline-view.js";

const REFRESH_MS = 1500;
const roofline = document.querySelector("[data-view=roofline]");
let rooflineAsked = false;

async function loadRoofline() {
  rooflineAsked = true;
  roofline.replaceChildren(element("p", { class: "muted" }, "Counting the models' weights…"));
  try {
    showRoofline(roofline, await (await call("console/roofline.json")).json());
  } catch (error) {
    rooflineAsked = false;
    roofline.replaceChildren(element("p", { class: "problem" }, `No roofline: ${error.message}`));
  }
}

function showView() {
  const name = location.hash === "#roofline" ? "roofline" : "playground";
  for (const view of document.querySelectorAll("[data-view]")) view.hidden = view.dataset.view !== name;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  if (name === "roofline" && !rooflineAsked && !byId("views").hidden) loadRoofline();
}

async function refresh() {
  try {
    await refreshLive();
    byId("live-problem").textContent = "";
  } catch (error) {
    byId("live-problem").textContent = `The server isn't answering: ${error.message}`;
  }
  if (byId("unlock").hidden && byId("views").hidden) {
    byId("views").hidden = false;
    showView();
  }
}

async function keepRefreshing() {
  if (!document.hidden && byId("unlock").hidden) await refresh();
  setTimeout(keepRefreshing, REFRESH_MS);
}

access.addEventListener("locked", () => {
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
