// Whatever comes from the server enters the page as a text node, never as markup.

/** The page's own elements, by id. */
export const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const button = (label, onclick) => element("button", { type: "button", onclick }, label);

/** A mistake that the user can put right, in the field that is given. */
export class Mistake extends Error {
  constructor(message, field) {
    super(message);
    this.field = field;
  }
}

/** A JSON value in one of the browser's stores, which may be full or turned off. */
export class Saved {
  constructor(storage, name) {
    this.storage = storage;
    this.key = `lastword.1.${name}`; // Raise the number when the shape of a saved value changes.
  }

  read() {
    try {
      return JSON.parse(window[this.storage].getItem(this.key));
    } catch {
      return null;
    }
  }

  /** Returns whether it was saved. */
  write(value) {
    try {
      window[this.storage].setItem(this.key, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  }
}
