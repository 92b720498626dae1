// Finished pictures, kept in this browser.

const KEPT = 200;

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("diffloom", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("pictures", { keyPath: "id", autoIncrement: true });
  Object.assign(opening, { onsuccess: () => resolve(opening.result), onerror: () => reject(opening.error) });
});

// A full disk shows only when the transaction ends, after its request has succeeded.
async function inStore(ask) {
  const transaction = (await database).transaction("pictures", "readwrite");
  const request = ask(transaction.objectStore("pictures"));
  return new Promise((resolve, reject) => {
    Object.assign(transaction, { oncomplete: () => resolve(request.result), onabort: () => reject(transaction.error) });
  });
}

export const forget = (id) => inStore((store) => store.delete(id));
export const remember = (blob, id) => inStore((store) => store.put(id ? { id, blob } : { blob }));

export async function remembered() {
  const all = await inStore((store) => store.getAll());
  await Promise.all(all.slice(0, -KEPT).map((each) => forget(each.id)));
  return all.slice(-KEPT);
}
