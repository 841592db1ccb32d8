"""What the engines that generate no tokens share: embeddings, reranking, images and speech."""
