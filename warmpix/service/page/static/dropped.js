// Finds the files in a drop. Folders are searched as sources/folders.py searches them.

import { EXTENSIONS } from "./extensions.js";

const promised = (call) => new Promise(call); // for the File System API's pairs of callbacks
const isImage = ({ name }) => EXTENSIONS.some((ending) => name.toLowerCase().endsWith(ending));

async function entriesOf(folder) {
  const reader = folder.createReader();
  const entries = [];
  for (;;) {
    const some = await promised(reader.readEntries.bind(reader)); // Chromium gives 100 at a time
    if (!some.length) return entries.sort((a, b) => (a.name < b.name ? -1 : 1));
    entries.push(...some);
  }
}

// Resolves to the number of things that it took or failed on.
async function walk(entry, selection) {
  const name = entry.fullPath.slice(1);
  try {
    if (entry.isFile) {
      selection.add(name, await promised(entry.file.bind(entry)));
      return 1;
    }
    let taken = 0;
    for (const child of await entriesOf(entry)) {
      if (child.name.startsWith(".") || (child.isFile && !isImage(child))) {
        selection.passOver(child.fullPath.slice(1));
      } else {
        taken += await walk(child, selection);
      }
    }
    return taken;
  } catch (error) {
    selection.refuse(name, `The browser cannot read this. ${error.message}`);
    return 1;
  }
}

// Tells `selection` of each file. One that was dropped itself is taken whatever its name.
export async function takeDropped(dataTransfer, selection) {
  const dropped = [...dataTransfer.items] // they are gone after the first await
    .filter((item) => item.kind === "file")
    .map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  for (const [entry, file] of dropped) {
    if (!entry?.isDirectory) selection.add(file.name, file);
    else if (!(await walk(entry, selection))) selection.refuse(entry.name, "This folder has no images.");
  }
  for (const [entry] of dropped) if (entry?.isDirectory) selection.forgetOthersIn(entry.name);
}
