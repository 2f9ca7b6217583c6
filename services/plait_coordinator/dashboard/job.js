// One job's page.

import { call, download, get, getUpTo, list } from "./api.js";
import { curve, forest, rectangles, timeline } from "./charts.js";
import { badge, facts, html, json, link, notice, section, table } from "./dom.js";
import { figures, firstTable } from "./figures.js";
import { crossValidation } from "./folds.js";
import { bytes, clock, date, number, runTime } from "./format.js";
import { cohort, sideBySide } from "./harmonising.js";
import { inference, medians } from "./inference.js";

const LOG_LINES = 500;
const RESULT_BYTES = 8 << 20;

function heading(job, route) {
  const cancel = () => confirm("Cancel this job?") && call(`${route}/cancel`, "POST");
  const button = !job.ended_at && html("button", { type: "button", onclick: cancel }, "Cancel");
  return html("h1", {}, job.name ?? job.algorithm, badge(job.state), button);
}

function overview(job) {
  const summary = facts({
    Job: job.id,
    Algorithm: job.algorithm,
    Submitted: date(job.created_at),
    "Run time": runTime(job),
    Attempt: job.attempt,
    Step: number(job.step),
    Checkpoint: job.checkpoint_step,
    Sums: job.sums,
    Sent: bytes(job.metrics.bytes_sent),
    Resumes: job.resumed_from && link("jobs", job.resumed_from),
  });
  const { error } = job;
  return section(null, summary,
    error && notice("failed", error.rank != null && `Rank ${error.rank} at ${error.site}: `, error.message, error.traceback && html("pre", {}, error.traceback)),
    job.waiting_for.map((awaited) => notice("queued", `Waiting: ${awaited.reason}`)),
    job.warnings.map((warning) => notice("warning", warning)),
  );
}

function outcome(result) {
  if (result === null) {
    return section("Result", notice("queued", `The result is over ${bytes(RESULT_BYTES)}, which is too large to show. Download result.json below, and read its warnings.`));
  }
  const isRegression = Array.isArray(result.terms) && result.terms.every((term) => term?.term);
  const numbers = Object.entries(result).filter(([name, value]) =>
    typeof value === "number" && !(name === "event" && result.encoding?.label) && (!isRegression || ["n", "events", "concordance", "deviance", "aic"].includes(name)));
  return section(isRegression ? result.formula : "Result",
    result.event != null && result.encoding?.label && facts({ Event: `${result.encoding.label.name} = ${result.event}` }),
    isRegression && forest(result),
    isRegression && inference(result),
    result.medians && result.median_intervals && medians(result),
    Array.isArray(result.warnings) && result.warnings.map((warning) => notice("warning", warning)),
    facts(Object.fromEntries(numbers.slice(0, 100).map(([name, value]) => [name, number(value, 6)]))),
    Array.isArray(result.auc_ci) && facts({ "auc, 95% interval": result.auc_ci.map((end) => number(end)).join(" to ") }),
    json("The result document", result),
  );
}

function downloads(route, job, artifacts) {
  const files = [
    ...(job.state === "succeeded" ? [{ name: "result.json", path: "result" }] : []),
    { name: "manifest.json", path: "manifest" },
    ...artifacts.map((file) => ({ ...file, path: `artifacts/${encodeURIComponent(file.name)}` })),
  ];
  const button = ({ name, path, size }) =>
    html("button", { type: "button", onclick: () => download(`${route}/${path}`, name) }, name, size != null && ` (${bytes(size)})`);
  return section("Downloads", files.map((file) => [button(file), " "]));
}

function partitions(matrix) {
  const label = (key) => `${key.id}: rank ${key.rank} at ${key.site}`;
  const title = `Matrix ${matrix.name}: ${matrix.shape.join(" × ")} in ${matrix.partitions.length} partitions`;
  return section(title, rectangles(matrix.shape, matrix.partitions, label));
}

export function jobPage(id) {
  const route = `jobs/${encodeURIComponent(id)}`;
  const [events, logs, fetched] = [[], [], new Map()];
  return async (stopRefreshing) => {
    const job = await get(route);
    const [manifest, curves, artifacts, matrices, result] = await Promise.all([
      get(`${route}/manifest`),
      list(`${route}/curves`),
      list(`${route}/artifacts`),
      list(`${route}/matrices`),
      job.state === "succeeded" && getUpTo(`${route}/result`, RESULT_BYTES),
      list(`${route}/events`, events),
      list(`${route}/logs`, logs),
    ]);
    logs.splice(0, logs.length - LOG_LINES);
    const pictures = await figures(route, artifacts, fetched);
    if (job.ended_at) stopRefreshing();
    return [
      heading(job, route),
      overview(job),
      result !== false && outcome(result),
      job.algorithm === "describe" && result?.table1 && firstTable(result.table1),
      result && crossValidation(result),
      pictures,
      job.algorithm === "inspect" && result?.comparison && sideBySide(result.comparison),
      cohort(result?.flow),
      curves.length > 0 && section("Metrics", html("div", { class: "curves" }, curves.map(curve))),
      section("Attempts",
        manifest.attempts.length > 0 && timeline(job, manifest.attempts, events),
        table(events, [["Time", (event) => clock(event.time)], ["Event", (event) => badge(event.kind)], ["", (event) => event.message]]),
      ),
      section("Tasks", table(job.tasks, [
        ["Rank", (task) => task.rank],
        ["Site", (task) => task.site],
        ["Part", (task) => task.path],
        ["Worker", (task) => task.worker],
        ["State", (task) => badge(task.state)],
        ["Step", (task) => number(task.step), true],
        ["Sent", (task) => bytes(task.bytes_sent), true],
      ])),
      matrices.map(partitions),
      logs.length > 0 && section("Log", html("pre", {}, logs.map((line) => `${clock(line.time)} ${line.site}/${line.rank} ${line.level} ${line.message}\n`))),
      downloads(route, job, artifacts),
      section(null, json("The job as it was submitted", job.spec)),
    ];
  };
}
