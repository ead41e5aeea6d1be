import { byId } from "./dom.js";
import { takeDropped } from "./dropped.js";
import * as results from "./results.js";
import { watch } from "./stats.js";

byId("pick").onchange = ({ target }) => {
  for (const file of target.files) results.add(file.name, file);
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
  takeDropped(event.dataTransfer, results);
};

watch();
