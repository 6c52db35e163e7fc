// A saved copy has no event stream.
if (location.protocol.startsWith("http")) {
  const RECONNECT_MILLISECONDS = 3000;
  const getMain = () => document.querySelector("main");
  const setText = (id, text) => document.getElementById(id)?.replaceChildren(text);
  // By id: whether the reader has left a <details> element open.
  const openStates = new Map();
  let isLoading = false, isStale = false, lastState = null, lastEventId = getMain().dataset.after;

  document.addEventListener("click", ({target}) => {
    const details = target.closest("summary")?.parentElement;
    if (details) openStates.set(details.id, !details.open);
  });

  // One request at a time, so that an older page never replaces a newer one.
  async function reloadReport() {
    isStale = true;
    if (isLoading) return;
    isLoading = true;
    while (isStale) {
      isStale = false;
      const response = await fetch("report").catch(() => null);
      if (!response?.ok) break;
      const main = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
      for (const details of main.querySelectorAll("details")) {
        details.open = openStates.get(details.id) ?? details.open;
      }
      getMain().replaceWith(main);
    }
    isLoading = false;
  }

  const handlers = {
    study: reloadReport,
    evaluation: reloadReport,
    progress({state, fits_done, fits_planned, seconds_left}) {
      if (state !== lastState) reloadReport();
      lastState = state;
      Object.assign(document.querySelector("progress") ?? {}, {max: fits_planned, value: fits_done});
      const remainingTime = seconds_left < 90 ? `${Math.ceil(seconds_left)} s` : `${Math.round(seconds_left / 60)} min`;
      setText("fits", `${fits_done} of ${fits_planned} fits${seconds_left ? `, about ${remainingTime} left` : ""}`);
    },
    epochs({epochs}) {
      const lastEpoch = epochs.at(-1);
      const losses = Object.keys(lastEpoch).filter((name) => name.endsWith("_loss"))
        .map((name) => `${name.replace("_", " ")} ${lastEpoch[name]?.toPrecision(4) ?? "undefined"}`);
      setText("epoch", `· ${lastEpoch.model}, epoch ${lastEpoch.epoch}: ${losses.join(", ")}`);
    },
  };

  // The stream ends whenever the run has no work, but a test evaluation or a resume can follow.
  function followRun() {
    if (!("live" in getMain().dataset)) return;
    if (document.hidden) return document.addEventListener("visibilitychange", followRun, {once: true});
    const events = new EventSource(`events?after=${lastEventId}`);
    for (const [kind, handler] of Object.entries(handlers)) {
      events.addEventListener(kind, (event) => {
        lastEventId = event.lastEventId;
        handler(JSON.parse(event.data));
      });
    }
    events.addEventListener("error", () => {
      events.close();
      setTimeout(followRun, RECONNECT_MILLISECONDS);
    });
  }

  followRun();
}
