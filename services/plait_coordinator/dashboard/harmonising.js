// A dataset's sites side by side, and the flow of a cohort.

import { html, notice, section, table } from "./dom.js";
import { number } from "./format.js";

const MOST_LEVELS = 8;
const faint = (text) => html("span", { class: "faint" }, text);

function summary(profile) {
  if (!profile) return faint("—");
  const { type, levels, typical, withheld } = profile;
  if (levels?.length) return [...levels.slice(0, MOST_LEVELS), ...(levels.length > MOST_LEVELS || withheld ? ["…"] : [])].join(", ");
  if (typical != null) return `around ${number(typical)}`;
  return faint(withheld ? `${type}, withheld` : levels ? "empty" : type);
}

export function sideBySide({ sites, columns, mismatches, left_out }) {
  const isOdd = (name, site) => mismatches.some((each) => each.column === name && each.sites.includes(site));
  const cell = (site, at) => ({ name, sites: profiles }) =>
    isOdd(name, site) ? html("mark", {}, summary(profiles[at])) : summary(profiles[at]);
  return section("The sites side by side",
    mismatches.map((mismatch) => notice("warning", mismatch.message)),
    !mismatches.length && html("p", { class: "faint" }, "No mismatch shows in what the sites allow to be seen."),
    table(columns, [["Column", (column) => column.name], ...sites.map((site, at) => [site, cell(site, at)])]),
    left_out > 0 && html("p", { class: "faint" }, `${number(left_out)} more columns are not compared.`),
  );
}

// Users' algorithms may have something else under the name `flow`.
export function cohort(flow) {
  if (!Array.isArray(flow) || !flow.every((step) => step?.name && step.kept !== undefined)) return null;
  const count = (heading, field) => [heading, (step) => (step[field] == null ? faint("withheld") : number(step[field])), true];
  return section("Cohort", table(flow, [["Step", (step) => step.name], count("Kept", "kept"), count("Excluded", "excluded"), count("Unknown", "unknown")]));
}
