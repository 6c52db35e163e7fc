// Reading forms, and showing each refusal beside its field. Listeners are on the document, since
// the pages replace their forms.

let isSubmitting = false;

/**
 * Call `action(form, submitter)` when the form with `formId` is submitted, one action at a time.
 * If it returns a path, go there.
 */
function handleSubmit(formId, action) {
  document.addEventListener("submit", async (event) => {
    if (event.target.id !== formId) return;
    event.preventDefault();
    if (isSubmitting) return;
    const submitterId = event.submitter?.id;
    setSubmitting(true, event.submitter);
    clearErrors();
    try {
      const path = await action(event.target, event.submitter);
      if (path) {
        location.assign(new URL(path, ROOT_URL));
        return;
      }
    } catch (error) {
      if (!(error instanceof RequestError)) reportError(error);
      const form = document.getElementById(formId) ?? document.querySelector("main");
      const actions = document.getElementById(submitterId)?.closest(".actions");
      showProblem(error.problem ?? {detail: String(error), errors: []}, form, actions ?? form);
    }
    setSubmitting(false);
  });
}

function setSubmitting(value, button) {
  isSubmitting = value;
  document.querySelector("[aria-busy]")?.removeAttribute("aria-busy");
  button?.setAttribute("aria-busy", "true");
}

function announce(text) {
  document.getElementById("announcement").textContent = text;
}

/** Return the values of the filled controls in `container`, by name. */
function readFields(container) {
  const fields = {};
  for (const control of container?.querySelectorAll("[name]") ?? []) {
    const isChoice = ["checkbox", "radio"].includes(control.type);
    if (control.value === "" || (isChoice && !control.checked)) continue;
    if (isChoice || control.matches("select")) fields[control.name] = JSON.parse(control.value);
    else if (control.type === "number") fields[control.name] = control.valueAsNumber;
    else if (control.matches("textarea")) fields[control.name] = control.value.split("\n").filter(Boolean);
    else fields[control.name] = control.value;
  }
  return fields;
}

/** Return the form's file and read options, with `extraFields`, as the API's multipart body. */
function buildFileForm(form, extraFields = {}) {
  const {files} = form.elements.file;
  if (files.length !== 1) throw new RequestError({errors: [{field: "file", message: "Choose one file."}]});
  const body = new FormData();
  body.append("file", files[0]);
  const fields = {...readFields(form.querySelector("#read-options")), ...extraFields};
  for (const [name, value] of Object.entries(fields)) {
    body.append(name, typeof value === "string" ? value : JSON.stringify(value));
  }
  return body;
}

/** Return a paragraph of `text`, with the names between its backticks as code. */
function createMessage(text, className) {
  const paragraph = Object.assign(document.createElement("p"), {className});
  for (const [index, part] of text.split(/`([^`]+)`/).entries()) {
    paragraph.append(index % 2 ? Object.assign(document.createElement("code"), {textContent: part}) : part);
  }
  return paragraph;
}

/** Show each error beside its control in `form`, or else in `fallbackContainer`. */
function showProblem({status, detail, errors}, form, fallbackContainer) {
  if (status === 401 && form.id === "sign-in") errors = [{field: "token", message: detail}];
  else if (status === 401) {
    const message = createMessage("You are not signed in. What you entered is kept. ", "error");
    const link = {href: new URL("sign-in", ROOT_URL), target: "_blank", textContent: "Sign in, in a new tab"};
    message.append(Object.assign(document.createElement("a"), link));
    message.role = "alert";
    fallbackContainer.append(message);
    return;
  }
  for (const [index, error] of (errors.length ? errors : [{field: "", message: detail}]).entries()) {
    const control = findControl(form, error);
    const message = Object.assign(createMessage(error.message, "error"), {id: `error-${index}`, role: "alert"});
    (control?.closest(".field, td") ?? fallbackContainer).append(message);
    control?.setAttribute("aria-invalid", "true");
    control?.setAttribute("aria-errormessage", message.id);
    message.closest("details")?.toggleAttribute("open", true);
    if (index === 0) {
      control?.focus();
      message.scrollIntoView({block: "nearest"});
    }
  }
}

function findControl(form, {field, message}) {
  if (field === "rows") field = "file";
  // The API quotes the name of the column whose declared type or exclusion it refuses.
  const columnControls = form.querySelectorAll(field === "exclude" ? "[name=exclude]:checked" : "[name=types]");
  if (["exclude", "file", "types"].includes(field)) {
    const control = [...columnControls].find(({value, dataset}) => {
      return value && message.includes(`'${JSON.parse(dataset.column ?? value)}'`);
    });
    if (control || field !== "file") return control;
  }
  return form.querySelector(`[name="${CSS.escape(field)}"]`);
}

function clearErrors() {
  for (const message of document.querySelectorAll(".error")) message.remove();
  for (const control of document.querySelectorAll("[aria-invalid]")) {
    control.removeAttribute("aria-invalid");
    control.removeAttribute("aria-errormessage");
  }
}

// The second click of a double click could hit a button that has replaced the first one.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button")) event.preventDefault();
});

// A page from the back-forward cache has an old state, and may still be submitting.
addEventListener("pageshow", (event) => {
  if (event.persisted) location.reload();
});

document.addEventListener("change", ({target}) => {
  if (target.type !== "file") return;
  const names = [...target.files].map((file) => file.name);
  document.getElementById("file-names").textContent = names.length > 1 ? `${names.length} files` : names.join();
});

// Choosing a corrected file with the same path would otherwise not be a change.
document.addEventListener("click", ({target}) => {
  if (target.type !== "file") return;
  target.value = "";
  target.dispatchEvent(new Event("change", {bubbles: true}));
});

// A file can be dropped anywhere on a page that has a file input.
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    const input = document.getElementById("field-file");
    if (!input || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    input.parentElement.classList.toggle("dragging", type === "dragover");
    if (type === "drop") {
      input.files = event.dataTransfer.files;
      input.dispatchEvent(new Event("change", {bubbles: true}));
    }
  });
}
