// Shows the page that the address names, and keeps it up to date.

import { Refused, token } from "./api.js";
import { html, section, update } from "./dom.js";
import { jobPage } from "./job.js";
import { datasetPage, datasetsPage, jobsPage, workersPage } from "./lists.js";

const REFRESH_MILLISECONDS = 1000;
const main = document.querySelector("main");
const problem = document.querySelector("#problem");
const signOut = document.querySelector("#sign-out");
let visit = 0;

function complain(message) {
  problem.textContent = message ?? "";
  problem.hidden = !message;
}

function askForToken() {
  const input = html("input", { id: "token", type: "password", autocomplete: "off", required: "" });
  const onsubmit = (event) => {
    event.preventDefault();
    token.set(input.value.trim());
    show();
  };
  const form = html("form", { onsubmit }, html("label", { for: "token" }, "Token"), input, html("button", {}, "Sign in"));
  main.replaceChildren(section("Sign in", form, html("p", { class: "faint" }, "A read-only token is enough to look.")));
  input.focus();
}

function pageOf(kind, name) {
  if (kind === "workers") return workersPage();
  if (kind === "datasets") return name ? datasetPage(name) : datasetsPage();
  return kind === "jobs" && name ? jobPage(name) : jobsPage(name);
}

async function show() {
  const thisVisit = ++visit;
  signOut.hidden = !token.get();
  if (!token.get()) return askForToken();
  const [, kind = "jobs", name] = location.hash.split("/").map(decodeURIComponent);
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.hash === `#/${kind}` ? "page" : null;
  }
  const page = pageOf(kind, name);
  main.replaceChildren();
  let isFinal = false;
  while (thisVisit === visit && !isFinal) {
    try {
      const elements = document.hidden && main.children.length ? null : await page(() => (isFinal = true));
      if (thisVisit !== visit) return;
      if (elements) update(main, elements);
      complain(null);
    } catch (error) {
      if (thisVisit !== visit) return;
      complain(error.message);
      if (error instanceof Refused) return leave();
    }
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
  }
}

function leave() {
  token.forget();
  show();
}

signOut.onclick = leave;
addEventListener("hashchange", show);
addEventListener("unhandledrejection", (event) => alert(event.reason.message));
show();
