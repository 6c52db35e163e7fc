const RUN_PATH = `v1/runs/${document.getElementById("run").dataset.run}`;
const MIN_POLL_MILLISECONDS = 1000;
// A busy service is polled less often: the interval is this multiple of its response time.
const POLL_INTERVAL_FACTOR = 4;

// As the server last rendered each region, so that the user's input is not a change.
const renderedRegions = new Map([...document.querySelectorAll("[data-region]")].map((region) => [region.id, region.outerHTML]));
let pollTimer = null;
let updateCount = 0;

function replaceRegion(newRegion) {
  const oldRegion = document.getElementById(newRegion.id);
  const focusedId = oldRegion.contains(document.activeElement) ? document.activeElement.id : null;
  renderedRegions.set(newRegion.id, newRegion.outerHTML);
  oldRegion.replaceWith(newRegion);
  if (newRegion.dataset.announcement) announce(newRegion.dataset.announcement);
  if (focusedId !== null) (document.getElementById(focusedId) ?? newRegion.closest("section").querySelector("h2")).focus();
}

async function updatePage() {
  const updateNumber = ++updateCount;
  const startTime = performance.now();
  try {
    const page = await fetchPage(location.href);
    // A later request may have finished first.
    if (updateNumber !== updateCount) return;
    for (const region of page.querySelectorAll("[data-region]")) {
      if (region.outerHTML !== renderedRegions.get(region.id)) replaceRegion(region);
    }
  } catch (error) {
    if (!(error instanceof RequestError)) throw error;
    // The reloaded page says that the run is deleted or the session is over. An outage is retried.
    if ([401, 404].includes(error.problem.status)) location.reload();
  }
  schedulePoll(POLL_INTERVAL_FACTOR * (performance.now() - startTime));
}

function schedulePoll(milliseconds) {
  clearTimeout(pollTimer);
  if ("live" in document.getElementById("run").dataset && !document.hidden) {
    pollTimer = setTimeout(updatePage, Math.max(milliseconds, MIN_POLL_MILLISECONDS));
  }
}

for (const [formId, action] of Object.entries({cancel: "cancel", resume: "resume", evaluate: "test-evaluation"})) {
  handleSubmit(formId, async () => {
    try {
      await sendRequest("POST", `${RUN_PATH}/${action}`);
    } catch (error) {
      // Another tab has spent the look, or the run has ended. The updated page shows that.
      const isOutdated = ["urn:heldout:already-evaluated", "urn:heldout:conflict"].includes(error.problem?.type);
      await updatePage();
      if (!isOutdated || document.getElementById(formId)) throw error;
      return;
    }
    await updatePage();
  });
}

handleSubmit("suggestions", async (_form, submitter) => {
  const run = await requestJson("POST", "v1/runs", JSON.parse(submitter.value));
  return `runs/${run.id}`;
});

/** A multipart request has one file, so several images are sent as JSON rows. */
async function readImageRow(file) {
  const reader = new FileReader();
  await new Promise((resolve, reject) => {
    reader.onload = resolve;
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
  return {image: reader.result.slice(reader.result.indexOf(",") + 1), file_name: file.name};
}

handleSubmit("predict", async (form) => {
  const result = form.querySelector("#prediction-result");
  URL.revokeObjectURL(result.querySelector("a")?.href);
  result.replaceChildren();
  const query = new URLSearchParams({format: "csv", ...readFields(form.querySelector("#output-options"))});
  const {files, multiple} = form.elements.file;
  const body = multiple && files.length > 1 ? {rows: await Promise.all([...files].map(readImageRow))} : buildFileForm(form);
  const request = await sendRequest("POST", `v1/models/${form.dataset.model}/predictions?${query}`, body);
  const prefix = files.length === 1 ? `${files[0].name.replace(/\.[^.]*$/, "")}-` : "";
  const fileName = `${prefix}predictions.${query.get("format")}`;
  const link = {href: URL.createObjectURL(request.response), download: fileName, textContent: fileName};
  const message = createMessage("The predictions are ready: ", "success");
  message.appendChild(Object.assign(document.createElement("a"), link)).click();
  const warnings = JSON.parse(request.getResponseHeader("Heldout-Warnings") ?? "[]");
  result.append(message, ...warnings.map((warning) => createMessage(warning, "notice")));
});

// Another tab may have changed the run.
document.addEventListener("visibilitychange", () => {
  if (!document.hidden) updatePage();
});
schedulePoll(0);
