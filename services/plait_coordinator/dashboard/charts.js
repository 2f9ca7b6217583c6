// The drawings: a metric's curve, a forest plot, the attempts' timeline and a map of rectangles.

import { html, svg, table } from "./dom.js";
import { duration, instant, number } from "./format.js";

const scale = (low, high, from, to) => (value) =>
  high === low ? (from + to) / 2 : from + ((value - low) / (high - low)) * (to - from);

const canvas = (width, height, label, ...children) =>
  svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label }, children);

const text = (x, y, anchor, content, attributes = {}) =>
  svg("text", { x, y, "text-anchor": anchor, ...attributes }, content);

const line = (x1, y1, x2, y2, kind) => svg("line", { x1, y1, x2, y2, class: kind });

export function curve({ name, steps, values }) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const x = scale(steps[0], steps.at(-1), 74, 330);
  const y = scale(low, high, 112, 10);
  const digits = [4, 6, 8].find((count) => number(low, count) !== number(high, count)) ?? 4;
  const points = steps.map((step, at) => `${x(step)},${y(values[at])}`).join(" ");
  const drawing = canvas(340, 134, `${name} by step`,
    [low, high].map((value) => [line(74, y(value), 330, y(value), "rule"), text(68, y(value) + 4, "end", number(value, digits))]),
    text(74, 130, "start", `step ${number(steps[0])}`),
    text(330, 130, "end", number(steps.at(-1))),
    svg("polyline", { points, class: "line" }),
    svg("circle", { cx: x(steps.at(-1)), cy: y(values.at(-1)), r: 3, class: "point" }),
  );
  return html("figure", {}, html("figcaption", {}, `${name}: ${number(values.at(-1))}`), drawing);
}

// Ratios are drawn on a log scale, which is the scale of the estimates themselves.
export function forest({ terms, link, ties, conf_level }) {
  const isDrawn = (term) => term.conf_low != null && (term.term !== "intercept" || terms.length === 1);
  const ends = terms.filter(isDrawn).flatMap((term) => [term.conf_low, term.conf_high]);
  const x = scale(Math.min(0, ...ends), Math.max(0, ...ends), 8, 312);
  const whiskers = (term) => canvas(320, 20, term.term,
    line(x(0), 0, x(0), 20, "null"),
    isDrawn(term) && [
      line(x(term.conf_low), 10, x(term.conf_high), 10, "line"),
      svg("rect", { x: x(term.estimate) - 4, y: 6, width: 8, height: 8, class: "point" }),
    ],
  );
  const hasRatio = terms.some((term) => "ratio" in term);
  const [value, low, high] = hasRatio ? ["ratio", "ratio_low", "ratio_high"] : ["estimate", "conf_low", "conf_high"];
  const heading = hasRatio ? (link === "logit" ? "Odds ratio" : ties ? "Hazard ratio" : "Ratio") : "Estimate";
  return table(terms, [
    ["Term", (term) => term.term],
    [`Dashed: ${hasRatio ? "1, on a log scale" : "0"}`, whiskers],
    [heading, (term) => (term.estimate == null ? "aliased" : number(term[value])), true],
    [`${number(100 * conf_level)}% interval`, (term) => `${number(term[low])} to ${number(term[high])}`, true],
    ["p", (term) => (term.p_value != null && term.p_value < 1e-4 ? "< 0.0001" : number(term.p_value, 2)), true],
  ]);
}

const SETBACKS = ["crashed", "worker_lost", "interrupted", "handed_over", "failed"];

export function timeline(job, attempts, events) {
  const [start, end] = [instant(attempts[0].started_at), instant(job.ended_at)];
  const x = scale(start, Math.max(end, start + 1e-3), 170, 1000);
  const y = (rank) => 4 + 24 * rank;
  const bottom = y(job.tasks.length);
  const bars = (attempt, task) => {
    const left = x(instant(attempt.started_at));
    const width = Math.max(x(instant(attempt.ended_at)) - left - 2, 2);
    const tone = attempt === attempts.at(-1) ? job.state : "recovering";
    const title = `attempt ${attempt.number}, from step ${attempt.from_step}, on ${attempt.workers[task.rank]}`;
    return [
      svg("rect", { x: left, y: y(task.rank), width, height: 18, rx: 3, class: `bar ${tone}` }, svg("title", {}, title)),
      width > 70 && text(left + 6, y(task.rank) + 13, "start", `attempt ${attempt.number}`, { class: "label" }),
    ];
  };
  const faults = events.filter((event) => SETBACKS.includes(event.kind) && event.rank != null);
  return canvas(1020, bottom + 16, "Attempts by rank",
    job.tasks.map((task) => [
      text(160, y(task.rank) + 13, "end", `rank ${task.rank} · ${task.site ?? "any site"}`, { class: "label" }),
      attempts.map((attempt) => bars(attempt, task)),
    ]),
    faults.map((event) =>
      text(x(instant(event.time)), y(event.rank) + 15, "middle", ["✕", svg("title", {}, event.message)], { class: `fault ${event.kind}` })),
    text(170, bottom + 12, "start", "0 s"),
    text(1000, bottom + 12, "end", duration(Math.max(end - start, 0))),
  );
}

// Pieces are rectangles of a whole, or hash buckets, which are drawn as equal bands.
export function rectangles(shape, pieces, label) {
  const y = scale(0, shape[0] || 1, 18, 258);
  const x = scale(0, shape[1] || 1, 80, 1010);
  const draw = (piece, at) => {
    const rows = piece.rows ?? [at, at + 1].map((end) => (end * shape[0]) / pieces.length);
    const columns = piece.columns ?? [0, shape[1]];
    const [left, top] = [x(columns[0]), y(rows[0])];
    const [width, height] = [x(columns[1]) - left, y(rows[1]) - top];
    const fill = `hsl(${(215 + 137.5 * piece.rank) % 360} 65% 55%)`;
    return [
      svg("rect", { x: left, y: top, width, height, fill, class: "piece" }, svg("title", {}, label(piece))),
      height > 14 && width > 7 * label(piece).length &&
        text(left + width / 2, top + height / 2 + 4, "middle", label(piece), { class: "label" }),
    ];
  };
  return canvas(1020, 264, "Pieces of the whole",
    pieces.map(draw),
    text(74, 28, "end", "row 0"),
    text(74, 258, "end", number(shape[0])),
    text(80, 12, "start", "column 0"),
    text(1010, 12, "end", number(shape[1])),
  );
}
