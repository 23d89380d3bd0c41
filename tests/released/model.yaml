format_version: 1
source_file: models/last.pt
source_sha256: a76cd5c07ef74f4f22239b4304a86b3fcc0f73eded14e4af0342d7bcbe02169d
safetensors_file: model.safetensors
safetensors_files: {}
created_at_unix: 1798260927
tensor_count: 2
total_tensor_bytes: 88
metadata:
  a:
    $type: tensor_ref
    dtype: F32
    shape: [3, 4]
    storage_key: '0'
    offset_elems: 0
    stride: [4, 1]
  b:
    $type: tensor_ref
    dtype: I64
    shape: [5]
    storage_key: '1'
    offset_elems: 0
    stride: [1]
security:
  objects: []
  calls: []
tensors:
- name: a
  dtype: F32
  shape: [3, 4]
  sha256: '29e1889124dc651e7bb488251123910767d042ae6dc47c280ec364655e24ab49'
- name: b
  dtype: I64
  shape: [5]
  sha256: '281b02b10f5f4997e5bf8c93343e6f2aa8bc81ffad6d6813c593181ebceda12a'
