// A regression's kind of errors, its tests of whole terms, and the comparison of its subgroups.

import { facts, html, table } from "./dom.js";
import { number } from "./format.js";

const pValue = (p) => (p != null && p < 1e-4 ? "< 0.0001" : number(p, 2));

function tests(title, rows, ...more) {
  if (!Array.isArray(rows) || !rows.length) return false;
  return [html("h3", {}, title), table(rows, [
    ["Term", (row) => row.term],
    ["Chi-square", (row) => number(row.statistic), true],
    ["df", (row) => row.df, true],
    ["p", (row) => pValue(row.p_value), true],
    ...more,
  ])];
}

export function inference(result) {
  const errors = result.se === "model" ? null : result.se;
  const shown = {
    "Standard errors": result.cluster ? `${result.clusters} clusters of ${result.cluster}` : errors,
    Theta: result.theta == null ? null : number(result.theta),
  };
  return [
    Object.values(shown).some(Boolean) && facts(shown),
    tests(result.tests === "lr" ? "Likelihood-ratio tests" : "Tests of terms", result.term_tests),
    tests(`Heterogeneity by ${result.by}`, result.heterogeneity?.concat(result.joint_heterogeneity ?? []),
      ["I²", (row) => (row.i_squared == null ? "" : `${Math.round(100 * row.i_squared)}%`), true]),
  ];
}
