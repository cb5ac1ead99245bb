# The SOLID paper's size study (B.8): Table 12's settings for Llama-2-7B, with its sizes for that model.
defenses:
  - layers: {parts: [k]}  # 0.25%, 20M
  - layers: {parts: [q, k]}  # 0.5%
  - layers: {parts: [q, k, v]}  # 50M
  - layers: {parts: [attention]}  # 1%
  # The table writes only "MLP" in the next two rows. One of its matrices and two of them give the stated sizes.
  - layers: {parts: [q, k, v, up]}  # 100M
  - layers: {parts: [attention, up, down]}  # 160M
  - layers: {layers: 0}  # 3%, 200M
  - layers: {whole: 0, layers: 1, parts: [q, v, o, up]}  # 300M
  - layers: {layers: 0-1}  # 7%
  - layers: {layers: 0-2}  # 600M
  - layers: {layers: 0-4}  # 15%
  - layers: {layers: 0-9}  # 30%
  - layers: {layers: 0-15}  # 50%
  - fully-secured
attacks: [ft-all]
