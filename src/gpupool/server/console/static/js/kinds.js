// The types of model: what each is called, and one to begin with.

export const KINDS = {
  llm: { label: "Chat", noun: "chat", example: "HuggingFaceTB/SmolLM2-135M-Instruct" },
  vision: { label: "Vision", noun: "vision", example: "HuggingFaceTB/SmolVLM-256M-Instruct" },
  image_gen: { label: "Images", noun: "image", example: "Tongyi-MAI/Z-Image-Turbo" },
  whisper: { label: "Speech", noun: "speech", example: "openai/whisper-tiny" },
  embedding: { label: "Embeddings", noun: "embedding", example: "sentence-transformers/all-MiniLM-L6-v2" },
  rerank: { label: "Rerank", noun: "reranking", example: "cross-encoder/ms-marco-MiniLM-L6-v2" },
};

export const LABELS = Object.fromEntries(Object.entries(KINDS).map(([type, { label }]) => [type, label]));
export const hasContext = (type) => type === "llm" || type === "vision";
export const nameOf = (model) => model.alias ?? model.model;

/** A model's id without its owner, or its folder without the path. */
export const tail = (name) => name.match(/([^\\/]+)[\\/]*$/)?.[1] ?? name;
