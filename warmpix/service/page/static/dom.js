export const byId = (id) => document.getElementById(id);
export const copyOf = (template) => byId(template).content.firstElementChild.cloneNode(true);

// Leaves text that is the same alone, or a screen reader would read it out again.
export function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
