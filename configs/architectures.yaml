# The shapes of the SOLID paper's models, so that `bench plan` needs no access to the hub for them.
meta-llama/Llama-2-70b-chat-hf:
  {model_type: llama, dtype: float16, vocab_size: 32000, hidden_size: 8192, intermediate_size: 28672,
   num_hidden_layers: 80, num_attention_heads: 64, num_key_value_heads: 8, max_position_embeddings: 4096}
meta-llama/Llama-2-7b-chat-hf:
  {model_type: llama, dtype: float16, vocab_size: 32000, hidden_size: 4096, intermediate_size: 11008,
   num_hidden_layers: 32, num_attention_heads: 32, max_position_embeddings: 4096}
mistralai/Mistral-7B-v0.1:
  {model_type: mistral, dtype: bfloat16, vocab_size: 32000, hidden_size: 4096, intermediate_size: 14336,
   num_hidden_layers: 32, num_attention_heads: 32, num_key_value_heads: 8, max_position_embeddings: 32768}
microsoft/phi-2:
  {model_type: phi, dtype: float16, vocab_size: 51200, hidden_size: 2560, intermediate_size: 10240,
   num_hidden_layers: 32, num_attention_heads: 32, max_position_embeddings: 2048}
microsoft/phi-1_5:
  {model_type: phi, dtype: float16, vocab_size: 51200, hidden_size: 2048, intermediate_size: 8192,
   num_hidden_layers: 24, num_attention_heads: 32, max_position_embeddings: 2048}
