// The constants and structs that the decoder's stages share. layout.py reads the host's from here.

constexpr u32 MAX_SUBSEQ_BYTES = 128;  // of a scan, per thread; or a half or quarter of it
constexpr u32 TILE_SUBSEQS = 256;      // subsequences per thread block
constexpr u32 GROUP_BLOCKS = 128;      // 8x8 blocks per thread block of the IDCT
constexpr u32 PATCH_WIDTH = 128;       // pixels per thread block of the colour stage
constexpr u32 PATCH_HEIGHT = 64;
constexpr u32 MAX_COMPONENTS = 4;
constexpr u32 MAX_MCU_BLOCKS = 10;
constexpr u32 MAX_TABLES = 8;
constexpr u32 COST_UNIT = 1024;  // bytes

// Why a file is left to Pillow. The statistics give these names in lower case.
enum Status : u32 {
  ACCEPTED,
  NOT_JPEG,
  PROGRESSIVE,  // with scans that are missing or out of order
  OTHER_CODING,
  ODD_HEADER,
  TOO_LARGE,
  BAD_CODE,
  SHORT_SCAN,
  BAD_RESTART,
  OUT_OF_RANGE,
  SLOW_TO_SYNC,
  FOUR_CHANNELS,  // which mode "unchanged" refuses
};

enum ColourSpace : u32 { GREY, YCBCR, RGB, CMYK, YCCK };

// Amounts of work and scratch that an image needs. Summed over the images before it, they are where
// its share of each array starts.
struct Amounts {
  u32 tiles, groups, patches;  // thread blocks of the entropy, IDCT and colour stages
  u32 tables;                  // Huffman lookup tables
  u32 blocks;                  // 8x8 blocks in the scans; the planes hold at most as many
  u32 quads;                   // tokens, in fours
};

// Written to host memory by read_headers. inverse_dct may change the status.
struct Summary {
  u32 status;
  u32 height, width;  // after the EXIF orientation; as stored if that is unknown
  u32 orientation;
  u32 grey;           // its pixels are written as one channel, and not as RGB
  u32 plain;          // whole, baseline, one scan, usual sampling: what nvJPEG's engines take
  u32 later_scans;    // of a progressive file. This and the rest are zero for one that is declined.
  u32 later_words;    // the memory that they need
  u32 most_tables;
  u32 cost;           // in COST_UNITs
  Amounts amounts;
};

// Hands thread blocks their tiles, or their later scans.
struct Tickets {
  u32 next, count;
};

// Where a component's blocks come in a scan.
struct BlockOrder {
  u32 first, mcu_columns, mcu_blocks, mcu_h, mcu_v;

  DEVICE u32 of(u32 x, u32 y) const {
    return first + (y / mcu_v * mcu_columns + x / mcu_h) * mcu_blocks + y % mcu_v * mcu_h + x % mcu_h;
  }
};

struct Component {
  u32 h, v;              // sampling factors
  u32 width, height;     // in samples
  u32 columns;           // blocks per row of the plane
  u32 first_block;       // of the plane, within the image
  u32 quant_at;          // where its quantisation table lies in the file
  u32 quant_wide;        // whether that has 16-bit values
  u32 dc_low;            // the low bits that its first DC scan leaves to later ones
  BlockOrder records;    // within the image
};

struct Scan {
  u32 begin, end;  // the entropy-coded bytes, within the file
  u32 first_tile, first_record, first_quad, first_table;
  u32 blocks, quads, tables;
  u32 interval;    // blocks between restart markers
  u32 mcu_blocks;
  u32 period;      // blocks after which the choice of tables repeats; divides mcu_blocks
  u32 dc_tables, ac_tables, components;  // three bits for each block of the MCU
};

// LONE_DC and AC_WITH_EOB_RUNS are a progressive file's.
enum TableKind : u32 { AC, DC, LONE_DC, AC_WITH_EOB_RUNS };

struct TableSource {
  const u8* counts;  // 16 counts by code length, then the symbols
  u64 kind;
};

struct LaterScan;

// All that read_headers learns about a file, for the later kernels.
struct JpegFrame {
  u32 orientation;  // must come first: the host writes it there if it was unknown
  u32 ease;         // orders the tiles: the lower, the longer they are likely to take to synchronise
  Amounts amounts;
  u32 most_tables, subseq_bytes;
  u32 width, height, h_max, v_max, colour_space, component_count, scan_count, plane_blocks;
  u32 channels;  // of its pixels: 1 or 3
  Component components[MAX_COMPONENTS];
  Scan scans[MAX_COMPONENTS];
  TableSource tables[MAX_TABLES];
  u32 later_scans, later_status;
  LaterScan* later;  // set by list_scans
};

// Tokens are the entropy stage's output: 16 bits for each Huffman symbol, in stream order.
// A block is one DC token (the sum of DC differences since its subsequence began, modulo 2^16),
// then AC tokens (zero run << 12 | 12-bit value) up to END_OF_BLOCK or coefficient 63. Each
// subsequence pads its tokens to a multiple of four with PADDING, whose value no coefficient can
// have. In a progressive file, a block has only its DC token.
constexpr u32 END_OF_BLOCK = 0;
constexpr u32 PADDING = 0x0800;

// Where a block's tokens start, and the subsequence whose DC base completes its DC token.
struct alignas(8) Record {
  u32 token, subseq;
};
constexpr u32 AFTER_RESTART = 0xffffffffu;  // Record.subseq when the base is zero

// What a tile tells the later tiles of its scan; see entropy.cu. Zero means "nothing yet".
struct TileState {
  u64 counts;           // its Progress
  u64 dc_low, dc_high;  // its DcSums
  u32 link;             // its entry and exit; see synchronise.cuh
  u32 unused;
};
