// The view state is stored in the URL fragment, as in #tab=Student&search=jane.

const readAddress = () => new URLSearchParams(location.hash.slice(1));

/** Stores `values` in the fragment, without adding a history entry. An empty value removes its name. */
function updateAddress(values) {
  const entries = Object.entries({ ...Object.fromEntries(readAddress()), ...values }).filter(([, value]) => value);
  const url = new URL(location.href);
  url.hash = new URLSearchParams(entries);
  history.replaceState(null, "", url);
}

/** Calls `restoreState` with the fragment's parameters, now and whenever the reader navigates to another fragment. */
function watchAddress(restoreState) {
  addEventListener("hashchange", () => restoreState(readAddress()));
  return restoreState(readAddress());
}

/** Makes the section links keep the view state, which following them would replace. */
function bindSectionLinks() {
  for (const link of document.querySelectorAll("nav a")) {
    link.onclick = (event) => {
      event.preventDefault();
      document.querySelector(link.hash).scrollIntoView();
      updateAddress({ section: link.hash.slice(1) });
    };
  }
  watchAddress((parameters) => document.getElementById(parameters.get("section"))?.scrollIntoView());
}
