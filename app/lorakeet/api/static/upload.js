// Uploads: files that are dropped or chosen, the dialog that names them, and their progress.
import { byId, setNote, size, toast } from "./dom.js";
import { upload } from "./server.js";

const PEFT_CONFIG = "adapter_config.json";
const PEFT_WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"];
const ARCHIVE = /\.(zip|tar\.gz|tgz)$/i;

export function enableUploads(onUploaded) {
  const offer = (files, folder) => {
    const needed = neededFiles(files);
    if (needed) openDialog(needed, folder, onUploaded);
    else toast(`Expected a PEFT folder with ${PEFT_CONFIG} and its weights, one archive, or one labml file.`);
  };
  for (const kind of ["files", "folder"]) {
    const input = byId(kind);
    byId(`choose-${kind}`).onclick = () => input.click();
    input.onchange = () => {
      // A chosen folder comes with all its subfolders, such as a Trainer's older checkpoints.
      const files = [...input.files].filter((file) => file.webkitRelativePath.split("/").length <= 2);
      offer(files, files[0]?.webkitRelativePath.split("/")[0]);
      input.value = "";
    };
  }
  acceptDrops(offer);
}

function acceptDrops(offer) {
  const highlight = (on) => document.body.classList.toggle("dragging", on);
  const withFiles = (handle) => (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (!byId("upload").open) handle(event.dataTransfer);
  };
  document.ondragleave = () => highlight(false);
  document.ondragover = withFiles(() => highlight(true));
  document.ondrop = withFiles(async ({ items, files }) => {
    highlight(false);
    const entry = items[0]?.webkitGetAsEntry();
    if (entry?.isDirectory && files.length === 1) offer(await filesIn(entry), entry.name);
    else offer([...files]);
  });
}

async function filesIn(directory) {
  const open = (name) => new Promise((done) => directory.getFile(name, {}, (entry) => entry.file(done), () => done()));
  return (await Promise.all([PEFT_CONFIG, ...PEFT_WEIGHTS].map(open))).filter(Boolean);
}

/** Of a PEFT folder only the config and the weights are sent: an optimiser's state can be far larger. */
function neededFiles(files) {
  const named = (name) => files.find((file) => file.name === name);
  const [config, weights] = [named(PEFT_CONFIG), PEFT_WEIGHTS.map(named).find(Boolean)];
  if (config || weights) return config && weights && [config, weights];
  return files.length === 1 && files;
}

function openDialog(files, folder, onUploaded) {
  const [dialog, note, name] = ["upload", "upload-note", "upload-name"].map(byId);
  const [form, progress, submit] = ["form", "progress", ".primary"].map((part) => dialog.querySelector(part));
  const single = files.length === 1 ? files[0].name : "";
  const sending = new AbortController();

  form.reset();
  name.value = suggestedName(folder || single.replace(/\.(tar\.gz|\w+)$/, ""));
  byId("alpha-field").hidden = !single || ARCHIVE.test(single);
  setNote(byId("upload-files"), files.map((file) => `${file.name} (${size(file.size)})`).join(", "));
  setNote(note, "A name that is already in use gets a new version.");
  byId("upload-cancel").onclick = () => dialog.close();
  dialog.onclose = () => sending.abort();

  const showProgress = (share) => {
    progress.value = share;
    setNote(note, share < 1 ? `Sending, ${Math.floor(100 * share)}%` : "Checking the adapter…");
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    const body = new FormData();
    if (byId("upload-alpha").value) body.append("alpha", byId("upload-alpha").value);
    for (const file of files) body.append("files", file, file.name);
    [submit.disabled, progress.hidden] = [true, false];
    showProgress(0);
    try {
      const adapter = await upload(name.value, body, showProgress, sending.signal);
      dialog.close();
      await onUploaded(adapter.name);
      toast(`Uploaded ${adapter.name}@${adapter.version}.`);
    } catch (error) {
      setNote(note, error.message, true);
    }
    [submit.disabled, progress.hidden] = [false, true];
  };
  dialog.showModal();
  name.select();
}

const suggestedName = (text) => text.replace(/[^\w.-]+/g, "-").replace(/^[._-]+|-+$/g, "").slice(0, 128);
