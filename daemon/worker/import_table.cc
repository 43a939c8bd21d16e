#include "daemon/worker/import_table.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <span>

#include "base/file.h"

namespace kcd::worker {
namespace {

// ELF gives addresses as integers.
template <class T>
T* Pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// The pages that the loader made read-only once it had relocated them.
std::span<char> SealedPages(const link_map& library) {
  struct Query {
    const link_map& library;
    std::span<char> pages;
  } query{library};
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* data) {
        auto& [wanted, pages] = *static_cast<Query*>(data);
        for (const Elf64_Phdr& segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
          if (object->dlpi_addr != wanted.l_addr || segment.p_type != PT_GNU_RELRO) continue;
          const uintptr_t page_mask = -static_cast<uintptr_t>(getpagesize());
          const uintptr_t start = object->dlpi_addr + segment.p_vaddr;
          pages = {Pointer<char>(start & page_mask),
                   Pointer<char>((start + segment.p_memsz) & page_mask)};
        }
        return 0;
      },
      &query);
  return query.pages;
}

absl::Status Protect(std::span<char> pages, int rights) {
  if (pages.empty() || mprotect(pages.data(), pages.size(), rights) == 0) return absl::OkStatus();
  return ErrnoStatus(errno, "cannot change a library's table of imports");
}

}  // namespace

absl::Status ReplaceImports(void* library, const std::map<std::string_view, void*>& replacements) {
  const link_map* loaded = nullptr;
  if (dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) != 0) {
    return FailedPrecondition("cannot find a library's table of imports: {}", dlerror());
  }
  // The loader has already made the addresses among these absolute.
  std::map<Elf64_Sxword, Elf64_Xword> dynamic;
  for (const Elf64_Dyn* entry = loaded->l_ld; entry->d_tag != DT_NULL; ++entry) {
    dynamic[entry->d_tag] = entry->d_un.d_val;
  }
  const auto* symbols = Pointer<const Elf64_Sym>(dynamic[DT_SYMTAB]);
  const auto* names = Pointer<const char>(dynamic[DT_STRTAB]);

  const std::span<char> sealed = SealedPages(*loaded);
  KCD_RETURN_IF_ERROR(Protect(sealed, PROT_READ | PROT_WRITE));
  for (const auto& [table, bytes] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
    const std::span relocations(Pointer<const Elf64_Rela>(dynamic[table]),
                                dynamic[bytes] / sizeof(Elf64_Rela));
    for (const Elf64_Rela& relocation : relocations) {
      const size_t symbol = ELF64_R_SYM(relocation.r_info);
      if (symbol == STN_UNDEF) continue;
      const auto replacement = replacements.find(names + symbols[symbol].st_name);
      if (replacement == replacements.end()) continue;
      *Pointer<void*>(loaded->l_addr + relocation.r_offset) = replacement->second;
    }
  }
  return Protect(sealed, PROT_READ);
}

}  // namespace kcd::worker
