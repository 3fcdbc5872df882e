// Keeps a module on its own copy of a library, by redoing the relocations that name that library.
#include "channel/own_symbols.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <span>
#include <vector>

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

using Address = ElfW(Addr);

/// The relocations whose value is a symbol's address plus the addend.
#if defined(__x86_64__)
constexpr std::array<unsigned, 3> address_relocations{R_X86_64_64, R_X86_64_GLOB_DAT,
                                                      R_X86_64_JUMP_SLOT};
#elif defined(__aarch64__)
constexpr std::array<unsigned, 3> address_relocations{R_AARCH64_ABS64, R_AARCH64_GLOB_DAT,
                                                      R_AARCH64_JUMP_SLOT};
#else
constexpr std::array<unsigned, 0> address_relocations{};
#endif

/// One loaded ELF file.
struct Image {
  Address base = 0;
  std::span<const ElfW(Phdr)> segments;

  [[nodiscard]] const ElfW(Phdr) * segment(ElfW(Word) type, Address address) const {
    const auto found = std::ranges::find_if(segments, [&](const ElfW(Phdr) & one) {
      return one.p_type == type && address - (base + one.p_vaddr) < one.p_memsz;
    });
    return found != segments.end() ? &*found : nullptr;
  }

  [[nodiscard]] bool loaded_writable(Address address) const {
    const auto* load = segment(PT_LOAD, address);
    return load != nullptr && (load->p_flags & PF_W) != 0;
  }

  [[nodiscard]] Address dynamic(ElfW(Sxword) tag) const {
    const auto found = std::ranges::find(segments, ElfW(Word){PT_DYNAMIC}, &ElfW(Phdr)::p_type);
    if (found == segments.end()) return 0;
    const auto* entry = reinterpret_cast<const ElfW(Dyn)*>(base + found->p_vaddr);
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) ++entry;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
  }

  /// Some loaders add the base to the dynamic section's pointers, and some do not.
  template <class T>
  [[nodiscard]] const T* table(ElfW(Sxword) tag) const {
    const Address address = dynamic(tag);
    return reinterpret_cast<const T*>(address < base ? base + address : address);
  }
};

std::vector<Image> loaded_images() {
  std::vector<Image> images;
  const auto add = [](dl_phdr_info* info, std::size_t /*size*/, void* list) {
    static_cast<std::vector<Image>*>(list)->push_back(
        {info->dlpi_addr, {info->dlpi_phdr, info->dlpi_phnum}});
    return 0;
  };
  dl_iterate_phdr(add, &images);
  return images;
}

class Binder {
 public:
  Binder(void* module, std::string_view space)
      : module_(module), space_(space), mangled_space_(cat(space.size(), space)) {}

  /// Nothing is written until all has been checked.
  void run() {
    link_map* map = nullptr;
    if (dlinfo(module_, RTLD_DI_LINKMAP, &map) != 0) refuse("the loader does not describe it");
    visit(reinterpret_cast<Address>(map->l_ld));
    for (const Patch& patch : patches_) apply(patch);
  }

 private:
  struct Patch {
    const Image* image;
    Address place;
    Address value;
  };

  /// Checks the image that holds `address`, and those that define what it uses of the namespace.
  const Image* visit(Address address) {
    const auto found = std::ranges::find_if(
        images_, [&](const Image& image) { return image.segment(PT_LOAD, address) != nullptr; });
    if (found == images_.end()) return nullptr;
    const Image& image = *found;
    if (std::ranges::count(visited_, &image) != 0) return &image;
    visited_.push_back(&image);
    for (const auto& [table, size] : {std::pair{DT_RELA, DT_RELASZ}, {DT_JMPREL, DT_PLTRELSZ}}) {
      const std::span relocations(image.table<Elf64_Rela>(table),
                                  image.dynamic(size) / sizeof(Elf64_Rela));
      for (const Elf64_Rela& relocation : relocations) check(image, relocation);
    }
    return &image;
  }

  void check(const Image& image, const Elf64_Rela& relocation) {
    const Elf64_Sym& symbol = image.table<Elf64_Sym>(DT_SYMTAB)[ELF64_R_SYM(relocation.r_info)];
    const char* name = image.table<char>(DT_STRTAB) + symbol.st_name;
    // Anywhere in the name, since a template of the standard library depends on its arguments.
    if (std::strstr(name, mangled_space_.c_str()) == nullptr) return;
    void* own = dlsym(module_, name);
    if (own == nullptr) return;
    const auto target = reinterpret_cast<Address>(own);
    const Image* home = visit(target);

    if (std::ranges::count(address_relocations, ELF64_R_TYPE(relocation.r_info)) == 0) {
      const void* other = dlsym(RTLD_DEFAULT, name);
      if (other != nullptr && other != own) refuse("both define ", printable(name));
      return;
    }
    const Patch patch{&image, image.base + relocation.r_offset, target + relocation.r_addend};
    if (*reinterpret_cast<const Address*>(patch.place) == patch.value) return;
    // Constructors have run by now, so it is too late to separate a variable.
    if (home != nullptr && home->loaded_writable(target) &&
        home->segment(PT_GNU_RELRO, target) == nullptr &&
        !std::string_view(name).starts_with("_ZT")) {
      refuse("they share the variable ", printable(name));
    }
    if (!image.loaded_writable(patch.place)) refuse("its code is not position-independent");
    patches_.push_back(patch);
  }

  void apply(const Patch& patch) const {
    const auto page_size = static_cast<Address>(sysconf(_SC_PAGESIZE));
    const Address page = patch.place & ~(page_size - 1);
    // The loader leaves a last, partial page writable.
    const auto* relro = patch.image->segment(PT_GNU_RELRO, patch.place);
    const bool sealed =
        relro != nullptr && page + page_size <= patch.image->base + relro->p_vaddr + relro->p_memsz;
    const auto protect = [&](int rights) {
      if (sealed && mprotect(reinterpret_cast<void*>(page), page_size, rights) != 0) {
        refuse("mprotect: ", errno_text(errno));
      }
    };
    protect(PROT_READ | PROT_WRITE);
    std::atomic_ref(*reinterpret_cast<Address*>(patch.place)).store(patch.value);
    protect(PROT_READ);
  }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... why) const {
    throw_error(Errc::unavailable, "the ", space_,
                " backend cannot be kept apart from another copy of ", space_,
                " in this program, such as libtorch's: ", why..., "; choose the backend auto");
  }

  void* const module_;
  const std::string_view space_;
  const std::string mangled_space_;
  const std::vector<Image> images_ = loaded_images();
  std::vector<const Image*> visited_;
  std::vector<Patch> patches_;
};

}  // namespace

void bind_own_symbols(void* module, std::string_view space) {
  if constexpr (sizeof(Address) == sizeof(Elf64_Addr)) Binder(module, space).run();
}

}  // namespace manyworld::detail
