// A click lands on the ad's plain address, so the browser carries the decision id on to the purchase.
for (const slot of document.querySelectorAll("a[data-decision]")) {
  const remember = () => localStorage.setItem(`decision:${slot.dataset.ad}`, slot.dataset.decision);
  for (const type of ["click", "auxclick"]) slot.addEventListener(type, remember);
}
for (const form of document.querySelectorAll("form[data-ad]")) {
  form.addEventListener("submit", () => {
    form.elements.decision_id.value = localStorage.getItem(`decision:${form.dataset.ad}`) ?? "";
  });
}

// A browser may bring a page back from memory, with its old ads.
addEventListener("pageshow", (event) => event.persisted && location.reload());

async function showSpend() {
  const spend = await fetch("/spend.json").then((reply) => reply.json()).catch(() => null);
  for (const figure of document.querySelectorAll("[data-spend]")) {
    const campaigns = figure.dataset.spend ? [figure.dataset.spend] : Object.keys(spend ?? {});
    const micros = campaigns.reduce((sum, campaign) => sum + (spend?.[campaign] ?? 0), 0);
    figure.textContent = spend ? `$${(micros / 1e6).toFixed(2)}` : "…";
  }
  setTimeout(showSpend, 1000);
}
showSpend();
