const getSetupForm = () => document.getElementById("setup");

function collectReadOptions(form) {
  const types = [...form.querySelectorAll("[name=types]")]
    .filter((select) => select.value)
    .map((select) => [JSON.parse(select.dataset.column), JSON.parse(select.value)]);
  return {...readFields(form.querySelector("#read-options")), types: Object.fromEntries(types)};
}

function collectSpec(form) {
  const {effort, "split.group": group, "split.time": time, ...fields} = readFields(form.querySelector("#run-options"));
  const exclude = [...form.querySelectorAll("[name=exclude]:checked")].map((checkbox) => JSON.parse(checkbox.value));
  return {...fields, ...effort, exclude, split: {group, time}};
}

/** Read the file again, and show the new data set with the choices that still apply to it. */
async function rereadDataset(form, submitterId) {
  const dataset = await requestJson("POST", `v1/datasets/${form.dataset.dataset}/rereads`, collectReadOptions(form));
  const url = new URL(`datasets/${dataset.id}`, ROOT_URL);
  form.replaceWith((await fetchPage(url)).getElementById("setup"));
  history.replaceState(null, "", url);
  const newForm = getSetupForm();
  appliedOptions = JSON.stringify(collectReadOptions(newForm));
  for (const control of form.querySelectorAll("#run-options [name], [name=exclude]:checked")) {
    const isChoice = ["checkbox", "radio"].includes(control.type);
    const newControl = [...newForm.elements].find(({name, value}) => {
      return name === control.name && (!isChoice || value === control.value);
    });
    if (newControl) Object.assign(newControl, isChoice ? {checked: control.checked} : {value: control.value});
    if (newControl?.selectedIndex < 0) newControl.selectedIndex = 0;
  }
  const oldDetails = form.querySelectorAll("details");
  newForm.querySelectorAll("details").forEach((details, index) => (details.open = oldDetails[index]?.open));
  document.getElementById(submitterId)?.focus();
}

// The markup's values, since a browser can restore edited controls after a reload.
getSetupForm().reset();
let appliedOptions = JSON.stringify(collectReadOptions(getSetupForm()));

handleSubmit("setup", async (form, submitter) => {
  const spec = collectSpec(form);
  if (JSON.stringify(collectReadOptions(form)) !== appliedOptions) await rereadDataset(form, submitter.id);
  if (submitter.value === "reread") {
    announce("The file has been read with these types and options.");
    return null;
  }
  setSubmitting(true, document.getElementById("start"));
  const run = await requestJson("POST", "v1/runs", {...spec, dataset: getSetupForm().dataset.dataset});
  return `runs/${run.id}`;
});

// Enter would press the form's first button, and not the one that belongs to the field.
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !event.target.matches("#setup input")) return;
  event.preventDefault();
  event.target.closest("section").querySelector("button")?.click();
});
