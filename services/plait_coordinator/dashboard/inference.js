// A regression's kind of errors and variances, its tests of whole terms, and the comparison of its subgroups.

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
    Groups: result.n_groups == null ? null : number(result.n_groups),
    ...Object.fromEntries(Object.entries(result.variances ?? {}).map(([name, value]) => [`Variance, ${name}`, number(value)])),
    "Intraclass correlation": result.icc == null ? null : number(result.icc),
  };
  return [
    Object.values(shown).some(Boolean) && facts(shown),
    tests(result.tests === "lr" ? "Likelihood-ratio tests" : "Tests of terms", result.term_tests),
    tests("Proportional hazards", result.proportional_hazards),
    tests(`Heterogeneity by ${result.by}`, result.heterogeneity?.concat(result.joint_heterogeneity ?? []),
      ["I²", (row) => (row.i_squared == null ? "" : `${Math.round(100 * row.i_squared)}%`), true]),
  ];
}

// The medians of survival curves, and the log-rank test.
export function medians(result) {
  const range = (ends) => ends.map((end) => number(end)).join(" to ");
  const median = (group) => {
    const bounds = result.median_bounds?.[group];
    return bounds && bounds[0] !== bounds[1] ? range(bounds) : number(result.medians[group]);
  };
  return [
    table(Object.keys(result.medians), [
      [result.by ?? "", (group) => group],
      ["Rows", (group) => number(result.rows_by_group[group]), true],
      ["Events", (group) => number(result.events_by_group[group]), true],
      ["Median", median, true],
      [`${number(100 * result.conf_level)}% interval`, (group) => range(result.median_intervals[group]), true],
    ]),
    result.logrank && tests("Log-rank test", [{ term: result.by, ...result.logrank }]),
  ];
}
