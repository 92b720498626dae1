// Finished pictures, kept in this browser.

const KEPT = 200;

const done = (request) =>
  new Promise((resolve, reject) => Object.assign(request, { onsuccess: () => resolve(request.result), onerror: () => reject(request.error) }));
const opening = indexedDB.open("diffloom", 1);
opening.onupgradeneeded = () => opening.result.createObjectStore("pictures", { keyPath: "id", autoIncrement: true });
const database = done(opening);
const store = async () => (await database).transaction("pictures", "readwrite").objectStore("pictures");

export const forget = async (id) => done((await store()).delete(id));
export const remember = async (blob) => ({ blob, id: await done((await store()).add({ blob })) });

export async function remembered() {
  const all = await done((await store()).getAll());
  await Promise.all(all.slice(0, -KEPT).map((each) => forget(each.id)));
  return all.slice(-KEPT);
}
