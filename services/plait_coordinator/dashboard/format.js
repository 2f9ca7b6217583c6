// Numbers and times as people read them.

export function number(value, digits = 4) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e9)) return value.toExponential(digits - 2);
  const options = size >= 10 ** digits ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits };
  return value.toLocaleString("en", options);
}

export function bytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), units.length - 1);
  return `${number((count ?? 0) / 1024 ** power, 3)} ${units[power]}`;
}

export function duration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export const instant = (time) => (time ? Date.parse(time) : Date.now()) / 1000;

export const runTime = (job) =>
  job.started_at && duration(Math.max(instant(job.ended_at) - instant(job.started_at), 0));

export const date = (time) => new Date(time).toLocaleString();

export const clock = (time) => new Date(time).toLocaleTimeString();
