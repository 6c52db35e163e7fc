// Requests to the public API. The pages change nothing in any other way.

const ROOT_URL = document.getElementById("home").href;
// Storage is per origin. The cookie also goes to the host's other ports, so alone it only reads.
const CSRF_STORAGE_KEY = `heldout-csrf-token ${ROOT_URL}`;

/** A refused or failed request. `problem` has the fields of the API's problem details. */
class RequestError extends Error {
  constructor(problem) {
    super(problem.detail);
    this.problem = {errors: [], ...problem};
  }
}

/** Send `body` as JSON, or as multipart if it is a FormData. fetch has no upload progress. */
async function sendRequest(method, path, body) {
  const request = new XMLHttpRequest();
  request.open(method, new URL(path, ROOT_URL));
  request.responseType = "blob";
  request.setRequestHeader("Accept", "application/json");
  request.setRequestHeader("Heldout-CSRF-Token", localStorage.getItem(CSRF_STORAGE_KEY) ?? "");
  if (body && !(body instanceof FormData)) {
    request.setRequestHeader("Content-Type", "application/json");
    body = JSON.stringify(body);
  }
  const progressBar = body instanceof FormData ? document.getElementById("upload-progress") : null;
  request.upload.onprogress = ({loaded, total}) => {
    progressBar?.toggleAttribute("hidden", false);
    // Without a value, the bar is indeterminate while the service reads the file.
    if (loaded < total) progressBar?.setAttribute("value", loaded / total);
    else progressBar?.removeAttribute("value");
  };
  await new Promise((resolve) => {
    request.onloadend = resolve;
    request.send(body);
  });
  progressBar?.toggleAttribute("hidden", true);
  if (request.getResponseHeader("Content-Type") === "application/problem+json") {
    throw new RequestError(JSON.parse(await request.response.text()));
  }
  if (request.status < 200 || request.status >= 300) {
    const cause = request.status ? `answered with status ${request.status}` : "did not answer";
    throw new RequestError({detail: `The service ${cause}. Check that it is running, and try again.`});
  }
  return request;
}

async function requestJson(method, path, body) {
  const request = await sendRequest(method, path, body);
  return JSON.parse(await request.response.text());
}

/** Return the document that the server renders for `url`. */
async function fetchPage(url) {
  const response = await fetch(url).catch(() => null);
  if (response?.ok) return new DOMParser().parseFromString(await response.text(), "text/html");
  throw new RequestError({status: response?.status, detail: "The page could not be updated. Reload it."});
}

document.getElementById("sign-out")?.addEventListener("submit", () => {
  localStorage.removeItem(CSRF_STORAGE_KEY);
});
