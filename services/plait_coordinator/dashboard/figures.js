// A job's SVG artifacts and its first table. Any site can write an artifact, so each is shown as an
// image, in which no script runs and nothing is fetched.

import { call } from "./api.js";
import { html, section, table } from "./dom.js";

const MOST_FIGURES = 12;
const FIGURE_BYTES = 4 << 20;

async function addressOf(path) {
  const blob = new Blob([await (await call(path)).arrayBuffer()], { type: "image/svg+xml" });
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.readAsDataURL(blob);
  });
}

// `fetched` keeps each figure by its digest, since the page of a running job is drawn again and again.
export async function figures(route, artifacts, fetched) {
  const shown = artifacts.filter(({ name, size }) => name.endsWith(".svg") && size <= FIGURE_BYTES).slice(0, MOST_FIGURES);
  const image = async ({ name, sha256 }) => {
    if (!fetched.has(sha256)) fetched.set(sha256, await addressOf(`${route}/artifacts/${encodeURIComponent(name)}`));
    return html("img", { src: fetched.get(sha256), alt: name });
  };
  return shown.length > 0 && section("Figures", html("div", { class: "figures" }, await Promise.all(shown.map(image))));
}

export function firstTable({ header, rows, notes }) {
  const columns = header.map((heading, at) => [heading, (row) => row[at], at > 1]);
  return section("Table 1", table(rows, columns), html("p", { class: "faint" }, notes.join(" ")));
}
