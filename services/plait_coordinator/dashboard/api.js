// The public REST API. The token lasts as long as the tab.

export class Refused extends Error {}

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (value) => sessionStorage.setItem("token", value),
  forget: () => sessionStorage.removeItem("token"),
};

export async function call(path, method = "GET") {
  const headers = { Authorization: `Bearer ${token.get()}` };
  const reply = await fetch(`v1/${path}`, { method, headers });
  if (reply.ok) return reply;
  const problem = await reply.json().catch(() => ({ detail: `HTTP ${reply.status}` }));
  throw reply.status === 401 ? new Refused(problem.detail) : new Error(problem.detail);
}

export const get = async (path) => (await call(path)).json();

// The document, or null if it has more than `limit` bytes. A proxy may hide the length, so count.
export async function getUpTo(path, limit) {
  const reader = (await call(path)).body.getReader();
  const chunks = [];
  for (let size = 0; size <= limit; size += chunks.at(-1).length) {
    const { done, value } = await reader.read();
    if (done) return JSON.parse(await new Blob(chunks).text());
    chunks.push(value);
  }
  await reader.cancel();
  return null;
}

// Appends to `items` what a list has beyond them. An item's id serves as the cursor.
export async function list(path, items = []) {
  let cursor = items.at(-1)?.id;
  do {
    const page = await get(cursor == null ? path : `${path}?cursor=${encodeURIComponent(cursor)}`);
    items.push(...page.items);
    cursor = page.next;
  } while (cursor != null);
  return items;
}

export async function download(path, name) {
  const address = URL.createObjectURL(await (await call(path)).blob());
  Object.assign(document.createElement("a"), { href: address, download: name }).click();
  URL.revokeObjectURL(address);
}
