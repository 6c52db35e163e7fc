handleSubmit("upload", async (form) => {
  announce("Uploading the file.");
  const dataset = await requestJson("POST", "v1/datasets", buildFileForm(form, {keep_file: true, reuse: true}));
  return `datasets/${dataset.id}`;
});

document.getElementById("field-file").addEventListener("change", ({target}) => {
  if (target.files.length) target.form.requestSubmit();
});
