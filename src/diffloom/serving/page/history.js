// The history of generated images, stored in this browser's IndexedDB.

const KEPT = 200;
const STORE = "pictures"; // Browsers hold users' history under this name, so it must not change.

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("diffloom", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore(STORE, { keyPath: "id", autoIncrement: true });
  Object.assign(opening, { onsuccess: () => resolve(opening.result), onerror: () => reject(opening.error) });
});

// Run one request on the store. Wait for the whole transaction, since a full disk is reported only when that ends.
async function inStore(makeRequest) {
  const transaction = (await database).transaction(STORE, "readwrite");
  const request = makeRequest(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    Object.assign(transaction, { oncomplete: () => resolve(request.result), onabort: () => reject(transaction.error) });
  });
}

export const forget = (id) => inStore((store) => store.delete(id));
export const remember = (blob, id) => inStore((store) => store.put(id ? { id, blob } : { blob }));

// Return the newest entries, oldest first, and delete the rest.
export async function remembered() {
  const all = await inStore((store) => store.getAll());
  await Promise.all(all.slice(0, -KEPT).map((entry) => forget(entry.id)));
  return all.slice(-KEPT);
}
