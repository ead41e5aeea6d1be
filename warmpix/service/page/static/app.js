import { byId } from "./dom.js";
import { takeDropped } from "./dropped.js";
import { Selection, sendShownAgain } from "./results.js";
import { watch } from "./stats.js";

byId("pick").onchange = ({ target }) => {
  const selection = new Selection();
  for (const file of target.files) selection.add(file.name, file);
  target.value = ""; // or picking the same file again would do nothing
};
// Without dragenter, a drop is lost if it comes just as another element moves under the pointer.
document.ondragenter = document.ondragover = (event) => {
  event.preventDefault();
  byId("drop").classList.add("over");
};
document.ondragleave = () => byId("drop").classList.remove("over");
document.ondrop = (event) => {
  event.preventDefault();
  byId("drop").classList.remove("over");
  takeDropped(event.dataTransfer, new Selection());
};
byId("options").onsubmit = (event) => {
  event.preventDefault();
  sendShownAgain();
};

watch();
