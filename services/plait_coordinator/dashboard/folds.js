// The scores of `folds` and `search`.

import { html, section, table } from "./dom.js";
import { number } from "./format.js";

// Users' algorithms may have something else under the name `cross_validation`.
export function crossValidation({ cross_validation: candidates, best }) {
  const isBest = (each) => each?.mean && each.folds && JSON.stringify(each.params) === JSON.stringify(best);
  const chosen = Array.isArray(candidates) && candidates.find(isBest);
  if (!chosen) return null;
  const scores = (of) => Object.keys(chosen.mean).map((name) => [name, (row) => number(of(row)[name], 4), true]);
  const params = Object.keys(best).map((name) => [name, (each) => String(each.params[name])]);
  const mark = ["", (each) => each === chosen && html("mark", {}, "best")];
  return section("Cross-validation",
    candidates.length > 1 && table(candidates, [...params, ...scores((each) => each.mean), mark]),
    table([...chosen.folds, { fold: "mean", ...chosen.mean }], [["Fold", (row) => row.fold], ["Rows", (row) => row.n && number(row.n), true], ...scores((row) => row)]),
  );
}
