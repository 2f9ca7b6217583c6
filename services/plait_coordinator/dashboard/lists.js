// The pages of jobs, workers and datasets. A page is a function that fetches and returns elements.

import { get, list } from "./api.js";
import { rectangles } from "./charts.js";
import { badge, html, json, link, notice, section, table } from "./dom.js";
import { bytes, date, number, runTime } from "./format.js";
import { cohort, sideBySide } from "./harmonising.js";

const title = (...children) => html("h1", {}, children);
const isApproval = (awaited) => awaited.reason.endsWith("its approval");

export const jobsPage = (cursor) => async () => {
  const page = await get(cursor ? `jobs?cursor=${encodeURIComponent(cursor)}` : "jobs");
  const columns = [
    ["Job", (job) => link("jobs", job.id, job.name ?? job.id)],
    ["Algorithm", (job) => job.algorithm],
    ["State", (job) => [badge(job.state), job.waiting_for.some(isApproval) && " for approval"]],
    ["Submitted", (job) => date(job.created_at)],
    ["Run time", runTime, true],
    ["Attempt", (job) => job.attempt, true],
    ["Step", (job) => number(job.step), true],
    ["Sent", (job) => bytes(job.metrics.bytes_sent), true],
  ];
  return [
    title("Jobs"),
    section(null, table(page.items, columns, "No jobs yet. Submit one with `plait run`.")),
    page.next && link("older", page.next, "Older jobs"),
  ];
};

export const workersPage = () => async () => {
  const bySite = Map.groupBy(await list("workers"), (worker) => worker.site);
  const columns = [
    ["Worker", (worker) => worker.id],
    ["Host", (worker) => worker.host],
    ["State", (worker) => badge(worker.state)],
    ["Route", (worker) => worker.route],
    ["Policy", (worker) => worker.policy],
    ["Version", (worker) => worker.version],
    ["Busy slots", (worker) => `${worker.busy} of ${worker.slots}`, true],
  ];
  const sites = [...bySite].map(([site, workers]) => section(site, table(workers, columns)));
  return [title("Workers"), sites.length ? sites : section(null, "No worker has registered.")];
};

export const datasetsPage = () => async () => {
  const columns = [
    ["Dataset", (dataset) => link("datasets", dataset.name)],
    ["State", (dataset) => badge(dataset.state)],
    ["Sites", (dataset) => [...new Set(dataset.spec.parts.map((part) => part.site))].join(", ")],
    ["Rows", (dataset) => number(dataset.map?.shape[0]), true],
    ["Columns", (dataset) => number(dataset.map?.shape[1]), true],
  ];
  return [title("Datasets"), section(null, table(await list("datasets"), columns, "No dataset is registered."))];
};

export const datasetPage = (name) => async () => {
  const { state, error, job, map, schema, parts, comparison, flow } = await get(`datasets/${encodeURIComponent(name)}`);
  const size = (piece) => [piece.rows, piece.columns].map(([begin, end]) => number(end - begin)).join(" × ");
  const columns = [
    ["Column", (column) => column.name],
    ["Type", (column) => column.type],
    ["Derived as", (column) => column.derived],
    ["Problem", (column) => column.problem],
  ];
  return [
    title(name, badge(state)),
    error && notice("failed", error.message),
    comparison && sideBySide(comparison),
    cohort(flow),
    map && section(`Federation map (${map.kind})`, rectangles(map.shape, map.pieces, (piece) => `${piece.site}: ${size(piece)}`)),
    schema && section("Agreed schema", table(schema, columns)),
    section(null, link("jobs", job, "The job that inspected it"), parts && json("What was detected in each part", parts)),
  ];
};
